"""Triton kernels that were written elsewhere, under `run` and under allclose at each project's own
tolerance.

    nox -s bench -- real_kernels [GLOB...]

Names are like tutorial_02, liger_rope and gpuemu_gelu_triton_buggy. Two repositories are cloned
from GitHub, or from BENCH_TRITON and BENCH_GPUEMU. The exit status is 1 if a planted fault is
missed or a kernel gets no verdict.
"""

import fnmatch
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row, timed, with_bytecode
from .real_kernel_files import HELPERS, LIGER, TUTORIAL_ENDS, TUTORIALS, Kernel, gpuemu_kernel

TRITON = os.environ.get("BENCH_TRITON", "https://github.com/triton-lang/Triton-to-tile-IR")
TRITON_COMMIT = "50ec1da08373023d0aa8469725c6b59dbd2da16e"
GPUEMU = os.environ.get("BENCH_GPUEMU", "https://github.com/sarkar-dipankar/gpuemu-corpus")
GPUEMU_COMMIT = "9f93e7f832f3d17feadd915a313d779c091f3b2d"
PACKAGES = ("liger-kernel==0.8.7", "pytest")  # A tutorial imports the second.
FAILS = ("diverges", "crashes")
PASSES = ("identical", "rounding", "unstable")
Laid = dict[Path, Kernel]


def checked_out(repository: str, commit: str, part: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", repository, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit, "--", part], cwd=folder, check=True)
    return folder / part


def write(folder: Path, kernel: Kernel, imports: str) -> Laid:
    folder.mkdir()
    path = folder / f"{folder.name}.py"
    path.write_text(kernel.text(imports))
    return {path: kernel}


def lay_out(scratch: Path) -> Laid:
    laid: Laid = {}
    tutorials = checked_out(TRITON, TRITON_COMMIT, "python/tutorials", scratch / "triton")
    for name, kernel in TUTORIALS.items():
        laid |= write(folder := scratch / f"tutorial_{name[:2]}", kernel, "import tutorial")
        definitions = (
            (tutorials / f"{name}.py").read_text().partition(f"\n{TUTORIAL_ENDS[name]}")[0]
        )
        (folder / "tutorial.py").write_text(definitions)
        shutil.copy(tutorials / "tileir" / "attention_tma.py", folder)
    for name, kernel in LIGER.items():
        laid |= write(
            scratch / f"liger_{name}",
            kernel,
            f"import liger_kernel.transformers.functional as L\n{HELPERS}",
        )
    corpus = checked_out(GPUEMU, GPUEMU_COMMIT, "gpuemu_corpus/data", scratch / "gpuemu")
    for source in sorted(corpus.glob("*_triton*")):
        laid |= write(
            folder := scratch / f"gpuemu_{source.name}", gpuemu_kernel(source), "import kernel"
        )
        shutil.copy(source / "kernel.py", folder)
    return laid


def judged(path: Path, kernel: Kernel) -> tuple[float, dict[str, Any], str]:
    packages = [word for package in PACKAGES for word in ("--with", package)]
    seconds, found = product(
        "run", path.name, "--torch", RELEASE, "-j", 1, *packages, cwd=path.parent
    )
    assert found["cells"], found["not_imported"]
    variables = {
        **with_bytecode(),
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": str(path.parents[1] / "library"),
    }
    command = [
        interpreter(*PACKAGES),
        PROGRAMS / "allclose_kernel.py",
        path,
        kernel.atol,
        kernel.rtol,
    ]
    return seconds, found["cells"][0], timed(command, env=variables)[1].strip() or "no answer"


def main(*patterns: str) -> int:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        scratch = Path(folder)
        (scratch / "library").mkdir()
        (scratch / "library" / "repromatrix").symlink_to(ROOT / "harness")
        laid = lay_out(scratch)
        chosen = [
            path
            for path in laid
            if any(fnmatch.fnmatch(path.stem, one) for one in patterns or ["*"])
        ]
        interpreter(*PACKAGES)
        row("kernel", "allclose", "given input", "with variants", "variants", "gradients", "time")
        wrong = []
        reasons = []
        answers = threads.map(lambda one: judged(one, laid[one]), chosen)
        for path, (seconds, cell, allclose) in zip(chosen, answers, strict=True):
            variants = cell["variants"] or {"given": cell["verdict"], "tried": 0}
            texts = [one["text"] for one in cell["limitations"] if one["kind"] == "gradients"]
            gradients = (
                "no"
                if any(text.startswith("Gradients") for text in texts)
                else "some"
                if texts
                else "yes"
            )
            gradients = "not reached" if variants["given"] in FAILS else gradients
            verdicts = variants["given"], cell["verdict"]
            row(path.stem, allclose, *verdicts, variants["tried"], gradients, f"{seconds:.0f} s")
            if cell["verdict"] not in (FAILS if path.stem.endswith("buggy") else (*FAILS, *PASSES)):
                wrong.append(path.stem)
            if cell["verdict"] not in PASSES:
                reasons.append(f"{path.stem}: {cell['reason']}")
    print("", *reasons, sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
