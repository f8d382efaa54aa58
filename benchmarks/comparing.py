"""What one comparison costs: python -m benchmarks.comparing [OTHER_CHECKOUT]

Time is the median of 60 calls under `watch`. Memory is the peak of a cell on an 80 MB input, less
that of the same cell on a tiny one. With another checkout of this project, its figures stand beside
ours.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import PROGRAMS, RELEASE, ROOT, interpreter, product, row, timed

ROWS = 78_125  # Of 256 float32 values, which makes 80 MB.
MODELS = (
    "x.relu() + 1",
    "(x.sin() * 2 + 1).sum(1)",
    "torch.sigmoid(x * 1.7) * x",
    "(x.sin() * 2 + 1).cumsum(1)",
)


def importing(checkout: Path, folder: Path) -> dict[str, str]:
    """Variables under which `repromatrix` is that checkout's."""
    shutil.copytree(checkout / "harness", folder / "repromatrix")
    shutil.copytree(checkout / "templates", folder / "templates")
    return {**os.environ, "PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}


def write_bundle(folder: Path, model: str, rows: int) -> None:
    folder.mkdir()
    (folder / "model.py").write_text(f"import torch\ndef build():\n    return lambda x: {model}\n")
    save = f"import torch; torch.manual_seed(0); torch.save(torch.randn({rows}, 256), 'input.pt')"
    subprocess.run([interpreter(), "-c", save], cwd=folder, check=True)


def memory(bundles: list[Path], variables: dict[str, str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        cells = product(
            "run", *bundles, "--torch", RELEASE, "--device", "cpu", cwd=scratch, env=variables
        )[1]["cells"]
    large, small = sorted(cells, key=lambda cell: cell["repro"])
    extra = large["evidence"]["peak_memory"] - small["evidence"]["peak_memory"]
    return (
        f"{extra / 1e6:,.0f} MB, {large['evidence']['seconds']['judge']:.1f} s, {large['verdict']}"
    )


def main(scratch: Path, checkouts: list[Path]) -> None:
    variables = [
        importing(checkout, scratch / f"package{number}")
        for number, checkout in enumerate(checkouts)
    ]
    row("a call under watch", *checkouts)
    outputs = [
        timed([interpreter(), PROGRAMS / "time_watch.py"], cwd=scratch, env=own, check=True)
        for own in variables
    ]
    for rows in zip(*(json.loads(output) for _, output in outputs), strict=True):
        row(
            rows[0][0],
            *(f"{milliseconds:.1f} ms, {'/'.join(verdicts)}" for _, milliseconds, verdicts in rows),
        )
    row("a cell on 80 MB", *checkouts)
    for number, model in enumerate(MODELS):
        bundles = [scratch / f"large{number}", scratch / f"small{number}"]
        write_bundle(bundles[0], model, ROWS)
        write_bundle(bundles[1], model, 64)
        row(model, *(memory(bundles, own) for own in variables))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), [ROOT, *map(Path, sys.argv[1:])])
