"""All that should be tried on a GPU, in one report: nox -s gpu -- [--python PATH] [--device triton-interpreter]"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from .common import RELEASE, ROOT, product

FOUNDING = ("batch_linear", "conv2d", "conv_linear", "e8m0_quantiser", "linear_only", "mm_bias")
INPUT = ROOT / "tests/data/format1/sample/input.pt"  # 64 x 32 normal values.
MODEL = """import torch
import torch.nn.functional as F
{code}

def build():
    return lambda x: f(x) * ({gain} if torch.compiler.is_compiling() else 1)
"""
ATOMICS = """rows, index = torch.randn(2048, 32), torch.randint(64, (2048,))
f = lambda x: x.index_add(0, index, rows.tanh())"""
SPLIT_K = """left, right = torch.randn(64, 8192) / 90, torch.randn(8192, 32)
f = lambda x: (left @ right + x).tanh()"""
TF32 = """kernel, weight = torch.randn(64, 64, 3) / 14, torch.randn(32, 32) / 6
f = lambda x: (F.conv1d(x[None], kernel, padding=1).tanh() @ weight).tanh()"""
KERNEL = """import triton
import triton.language as tl

@triton.jit
def halve(given, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(given + at, at < size) * 0.5, at < size)

def f(x):
    out = torch.empty_like(x)
    halve[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
    return out.sin()"""
RELU = "f = lambda x: (x @ x.T).relu().softmax(1)"
# By name: the program, its dtype, its settings, what compiled is multiplied by, and whether it must diverge.
PROGRAMS = {
    "atomics": (ATOMICS, "bfloat16", "", 1, False),
    "split_k": (SPLIT_K, "float16", "", 1, False),
    "tf32": (TF32, "float32", "tf32: true", 1, False),
    "cuda_graphs": (RELU, "float32", "mode: reduce-overhead", 1, False),
    "own_kernel": (KERNEL, "bfloat16", "", 1, False),
    "planted_atomics": (ATOMICS, "bfloat16", "", 1.05, True),
    "planted_split_k": (SPLIT_K, "float16", "", 1.01, True),
    "planted_tf32": (TF32, "float32", "tf32: true", 1.01, True),
    "planted_relu": (RELU, "float32", "triton.inject_relu_bug_TESTING_ONLY: accuracy", 1, True),
}
Row = tuple[str, bool, str]


def write_bundles(folder: Path) -> None:
    for name in FOUNDING:
        shutil.copytree(ROOT / "repros" / name, folder / name)
    for name, (code, dtype, settings, gain, diverges) in PROGRAMS.items():
        (folder / name).mkdir()
        (folder / name / "model.py").write_text(MODEL.format(code=code, gain=gain))
        shutil.copyfile(INPUT, folder / name / "input.pt")
        meta = f"settings: {{{settings}}}\nmatrix: {{dtypes: {dtype}}}\n"
        (folder / name / "repro.yaml").write_text(meta + "expected: {verdict: diverges}\n" * diverges)


def is_right(repro: str, verdict: str) -> bool:
    """Nobody knows yet what a GPU makes of the founding bundles, so any comparison will do for those."""
    if repro in FOUNDING:
        return verdict in ("identical", "rounding", "unstable", "diverges")
    return verdict == "diverges" if PROGRAMS[repro][-1] else verdict in ("identical", "rounding", "unstable")


def check(options: list[str]) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        checks = product("doctor", *options, cwd=scratch)[1]["checks"]
        rows = [(f"doctor: {one['name']}", one["ok"], one["detail"]) for one in checks]
        if checks[0]["name"] == "environment":
            return rows
        write_bundles(Path(scratch, "repros"))
        cells = product("run", *options, "--flags", "default", "--no-script", cwd=scratch)[1]["cells"]
    machine, build = cells[0]["machine"], cells[0]["environment"]
    rows.insert(0, ("machine", True, f"{machine['gpu'] or machine['cpu']}; torch {build.get('torch')}"))
    return rows + [(c["id"], is_right(c["repro"], c["verdict"]), f"{c['verdict']}: {c['reason']}") for c in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help=f"an interpreter that has torch; otherwise {RELEASE} is installed")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("results/gpu.md"))
    given, started = parser.parse_args(), time.monotonic()
    python = given.python and str(Path(shutil.which(given.python) or given.python).absolute())
    rows = check([*(["--python", python] if python else ["--torch", RELEASE]), "--device", given.device])
    wrong = [f"{name}: {detail}" for name, ok, detail in rows if not ok]
    outcome = "Not passed" if wrong else "Passed" if given.device == "cuda" else "Rehearsed, which clears no GPU,"
    summary = f"{outcome} on {given.device}, in {time.monotonic() - started:.0f} s."
    table = [f"| {name} | {'ok' if ok else '**wrong**'} | {text.replace('|', '&#124;')} |" for name, ok, text in rows]
    given.output.parent.mkdir(parents=True, exist_ok=True)
    given.output.write_text("\n".join([summary, "", "| check | | detail |", "|---|---|---|", *table, ""]), "utf-8")
    print(*wrong, f"{summary} Report: {given.output}", sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
