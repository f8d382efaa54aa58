"""Faults planted in right kernels, under `check(vary=True)` and under allclose: python -m
benchmarks.kernels [GLOB]

It then times variants that need no new compile.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row, timed, with_bytecode

FAILS = ("diverges", "crashes")
TRIALS = 100
MODEL = """import torch

def build():
    layers = [(torch.nn.Linear({width}, {width}, bias=False), torch.nn.ReLU()) for _ in range({layers})]
    return torch.nn.Sequential(*(part for layer in layers for part in layer))
"""
EAGER_CALL = """import sys, timeit, torch, model
torch.set_num_threads(1)
torch.save((x := torch.randn(int(sys.argv[1]), int(sys.argv[2])),), "input.pt")
net = model.build()
with torch.no_grad():
    print(sorted(timeit.repeat(lambda: net(x), number=1, repeat=21))[10])
"""
SHAPES = [(64, 64, 2), (256, 512, 4), (1024, 1024, 4)]  # Rows, width and layers.


def planted_faults(names: str, scratch: Path) -> list[dict[str, Any]]:
    (scratch / "repromatrix").symlink_to(ROOT / "harness")
    variables = {**with_bytecode(), "TRITON_INTERPRET": "1", "PYTHONPATH": str(scratch)}
    command = [interpreter("triton"), PROGRAMS / "check_kernels.py"]
    files = sorted((PROGRAMS / "kernels").glob(f"{names}.py"))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        outputs = threads.map(
            lambda file: timed([*command, file], env=variables, check=True)[1], files
        )
    return [json.loads(line) for output in outputs for line in output.splitlines()]


def report_faults(found: list[dict[str, Any]]) -> None:
    right = [one for one in found if one["kind"] is None]
    changing = [one for one in found if one.get("changes")]
    others = [one for one in found if one["kind"] and not one["changes"]]
    kinds = {
        kind: [one for one in changing if one["kind"] == kind]
        for kind in sorted({c["kind"] for c in changing})
    }
    groups = {
        **kinds,
        "all that change behaviour": changing,
        "no change seen": others,
        "right kernels": right,
    }
    row("kernels", "count", "failed by repromatrix", "failed by allclose")
    for name, group in groups.items():
        row(
            name,
            len(group),
            sum(one["verdict"] in FAILS for one in group),
            sum(not one["allclose"] for one in group),
        )
    rate = sum(one["tried"] for one in right) / sum(one["seconds"] for one in right)
    print(f"On the right kernels it judged {rate:.0f} variants a second.")
    for one in found:
        if (one["verdict"] in FAILS) != bool(one.get("changes")):
            print(
                one["kernel"],
                one.get("change"),
                f"changes: {one.get('changes')}",
                one["verdict"],
                one["reason"],
            )


def report_costs(scratch: Path) -> None:
    """The time of the variants is the worker's own figure. It includes making each input."""
    row(
        "input and layers",
        "eager call, ms",
        "variant, ms",
        "in eager calls",
        "variants a second",
        "verdict",
    )
    for rows, width, layers in SHAPES:
        (folder := scratch / f"net{width}").mkdir()
        (folder / "model.py").write_text(MODEL.format(width=width, layers=layers))
        eager = float(
            timed([interpreter(), "-B", "-c", EAGER_CALL, rows, width], cwd=folder, check=True)[1]
        )
        (cell,) = product(
            "run", folder, "--torch", RELEASE, "--device", "cpu", "--trials", TRIALS, cwd=scratch
        )[1]["cells"]
        each = cell["variants"]["seconds"] / TRIALS
        figures = (
            f"{eager * 1e3:.2f}",
            f"{each * 1e3:.1f}",
            f"{each / eager:.1f}",
            f"{1 / each:.0f}",
        )
        row(f"{rows} x {width}, {layers}", *figures, cell["verdict"])


def main(names: str = "*") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if found := planted_faults(names, Path(scratch)):
            report_faults(found)
        report_costs(Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
