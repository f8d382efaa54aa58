"""The driver's cost for many cells, and a worker's memory for a large model."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from repromatrix.driver.cli import start_quickly
from repromatrix.driver.hosts import HostOptions
from repromatrix.driver.planning.planner import Options, open_planner
from repromatrix.driver.results.store import read_record
from repromatrix.driver.running.cell_jobs import RunOptions
from repromatrix.driver.workflows.matrix import run_matrix

from .common import RELEASE, ROOT, interpreter, product, row, timed

LARGE_MODEL = """
from torch import nn

def build():
    return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(4096, 4096), nn.GELU())))
"""


def many_cells(count: int) -> tuple[float, float]:
    """Every cell gets a real record, so that only the driver is timed. Returns seconds and MB."""
    start_quickly()  # As the command does.
    sample = next(
        r
        for path in sorted(ROOT.glob("tests/data/format1/results/sample/cells/*"))
        if (r := read_record(path)) and r.verdict == "identical"
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for number in range(count // 100):
            shutil.copytree(ROOT / "repros" / "mm_bias", f"repros/bundle{number}")
        flags = "".join(f"  set{size}: {{max_fusion_size: {size + 1}}}\n" for size in range(25))
        Path("matrix.yaml").write_text(
            f"torch: [2.14.1, 2.16.0]\ndevices: cpu\ndtypes: [fp32, bf16]\nflags:\n{flags}"
        )
        started = time.perf_counter()
        with open_planner(Options(), RunOptions()) as planner:
            runner = planner.runner

            def settle(cell):  # type: ignore[no-untyped-def]
                runner.stored(cell)
                axes = {
                    key: getattr(cell, key)
                    for key in ("repro", "env", "torch", "dtype", "flags", "flag_set")
                }
                return runner.store.save(replace(sample, **axes, bundle=cell.bundle.digest))

            runner.settle = settle  # type: ignore[method-assign]
            runner.store.save_versions(sample, "collect_env")
            assert len(run_matrix(runner, planner.plan([]), HostOptions()).records) == count
        return time.perf_counter() - started, resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss / 1024


def growth() -> None:
    """Each count in a new process, five times in turn."""
    runs: dict[int, list[list[float]]] = {1_000: [], 10_000: []}
    for count in list(runs) * 5:
        printed = timed([sys.executable, "-m", "benchmarks.scale", count], check=True)[1]
        runs[count].append(list(map(float, printed.split())))
    medians = {
        count: [statistics.median(column) for column in zip(*found, strict=True)]
        for count, found in runs.items()
    }
    for count, (seconds, peak) in medians.items():
        row(f"planning, storing and reporting {count:,} cells", f"{seconds:.1f} s, {peak:.0f} MB")
    row("the ratio", f"{medians[10_000][0] / medians[1_000][0]:.1f}")


def large_model() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model.py").write_text(LARGE_MODEL)
        make = (
            "import torch, model; torch.save(model.build().state_dict(), 'sd.pt'); "
            "torch.save(torch.randn(4, 4096), 'input.pt')"
        )
        subprocess.run([interpreter(), "-B", "-c", make], cwd=scratch, check=True)
        size = Path(scratch, "sd.pt").stat().st_size
        for label, edit in (
            ("rounding", ""),
            (
                "a fault",
                "\nimport torch\nnn.GELU.forward = lambda s, x: "
                "torch.nn.functional.gelu(x) * (1.01 if torch.compiler.is_compiling() else 1)\n",
            ),
        ):
            Path(scratch, "model.py").write_text(LARGE_MODEL + edit)
            cell = product("run", "--torch", RELEASE, "--no-script", cwd=scratch)[1]["cells"][0]
            evidence = cell["evidence"]
            row(
                f"{size / 2**30:.1f} GiB of weights, {label}",
                f"{cell['verdict']}, {evidence['replays']} replays, peak "
                f"{evidence['peak_memory'] / size:.1f} times the weights",
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*many_cells(int(sys.argv[1])))
    else:
        growth()
        large_model()
