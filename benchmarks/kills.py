"""Kill a running matrix, or a part of it, at random moments: python -m benchmarks.kills [KILLS]
[SEED]

After each, no result that was stored or announced may be lost or run again, and none may have a
false verdict. Only processes that descend from the command started here are killed.
"""

import collections
import contextlib
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from repromatrix.driver.results.store import read_record

from .common import COMMAND, RELEASE, ROOT, empty_cache, row

BUNDLES = 400  # More than will finish, each with a kernel of its own.
PROGRAMS = {
    "identical": "x.abs() + {number}",
    "rounding": "(x.exp() + {number}).sum(-1) * (1 + 2**-23 * compiling())",
    "diverges": "x.abs() + {number} + compiling()",
}
HEADER = "import torch\ncompiling = torch.compiler.is_compiling\n"
RUN = [*COMMAND, "run", "--torch", RELEASE, "--device", "cpu", "--dtype", "float32", "--no-script"]
# How often each is drawn while cells are running.
PARTS = {"driver": 3, "parent": 1, "cell": 4, "compiler": 4}
WHILE_STARTING = 0.6  # The chance that a new driver is killed before it is seen to run a cell.
TOOLS = ("g++", "cc1plus", "as", "collect2", "ld")


def write_bundles(folder: Path) -> None:
    for number in range(BUNDLES):
        verdict = list(PROGRAMS)[number % len(PROGRAMS)]
        (bundle := folder / "repros" / f"r{number:03}-{verdict}").mkdir(parents=True)
        shutil.copy(ROOT / "tests/data/format1/sample/input.pt", bundle)
        formula = PROGRAMS[verdict].format(number=number + 2)
        (bundle / "model.py").write_text(f"{HEADER}def build():\n    return lambda x: {formula}\n")
        (bundle / "repro.yaml").write_text(
            "format: 1\n" + "expected: {verdict: diverges}\n" * (verdict == "diverges")
        )


def parts_of(driver: psutil.Process) -> dict[str, list[psutil.Process]]:
    found = collections.defaultdict(list, driver=[driver])
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if process.name() in TOOLS:
                found["compiler"].append(process)
            elif "server" in process.cmdline() and process.ppid() == driver.pid:
                found["parent"].append(process)
            elif (
                "server" in process.cmdline()
                and "RunCell" in Path(process.cwd(), "../job.json").read_text()
            ):
                found["cell"].append(process)
    return found


class Matrix:
    def __init__(self, folder: Path) -> None:
        self.folder, self.variables = folder, empty_cache(folder / "cache")
        self.driver: psutil.Popen | None = None
        self.kept: dict[str, float] = {}  # When each result that has a verdict was finished.
        self.faults: set[str] = set()

    def running(self) -> psutil.Popen:
        if self.driver is None or self.driver.poll() is not None:
            with (self.folder / "log").open("a") as log:
                self.driver = psutil.Popen(
                    RUN, cwd=self.folder, env=self.variables, stdout=log, stderr=log
                )
        return self.driver

    def kill(self, draw: random.Random) -> tuple[str, bool]:
        """Returns what was killed, and whether a cell was running."""
        among_cells = (self.driver and self.driver.poll() is None) or draw.random() > WHILE_STARTING
        part = draw.choices(list(PARTS), list(PARTS.values()))[0] if among_cells else "driver"
        self.running()
        while among_cells and not parts_of(self.running())["cell"]:
            time.sleep(0.05)
        time.sleep(draw.uniform(0, 3 if among_cells else 8))
        while True:
            parts = parts_of(driver := self.running())
            with contextlib.suppress(psutil.NoSuchProcess):
                if parts[part] and (parts["cell"] or not among_cells):
                    draw.choice(parts[part]).send_signal(
                        draw.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
                    )
                    break
            time.sleep(0.02)
        if part == "driver":
            driver.wait(60)
        return part, bool(parts["cell"])

    def check(self) -> None:
        announced = re.findall(
            rf"\] (?:{'|'.join(PROGRAMS)}) +(r\d+-\w+)/", (self.folder / "log").read_text()
        )
        stored = {}
        for path in self.folder.glob("results/*/cells/*.json"):
            if (record := read_record(path)) is None:
                self.faults.add(f"damaged: {path.parts[-3]}")
            elif record.verdict == record.repro.partition("-")[2]:
                stored[record.repro] = record.finished
            elif (
                record.verdict != "error" and not record.evidence.conditions.failed_checks
            ):  # Neither is kept for the next run.
                self.faults.add(f"false verdict: {record.repro} {record.verdict}: {record.reason}")
        self.faults |= {f"lost: {name}" for name in announced if name not in stored}
        self.faults |= {
            f"lost or run again: {name}"
            for name, when in self.kept.items()
            if stored.get(name) != when
        }
        self.kept = stored

    def finish(self) -> None:
        """Let the cells that were cut off, and a few more, run to their end."""
        if self.driver and self.driver.poll() is None:
            self.driver.terminate()
            self.driver.wait(60)
        self.check()
        tried = [path.parts[-3] for path in self.folder.glob("results/*/cells/*.json")]
        names = sorted(path.name for path in (self.folder / "repros").iterdir())
        names = sorted({*tried, *[name for name in names if name not in tried][:4]})
        subprocess.run([*RUN, *names], cwd=self.folder, env=self.variables, capture_output=True)
        self.check()
        self.faults |= {f"never finished: {name}" for name in names if name not in self.kept}


def main(folder: Path, kills: int = 200, seed: int = 0) -> int:
    write_bundles(folder)
    draw, matrix, done = (
        random.Random(seed),
        Matrix(folder),
        collections.Counter[tuple[str, bool]](),
    )
    try:
        for _ in range(kills):
            done[matrix.kill(draw)] += 1
            matrix.check()
    finally:
        matrix.finish()
    for (part, among_cells), times in sorted(done.items()):
        row(part, "among running cells" if among_cells else "while starting", times)
    row("results kept", len(matrix.kept), f"{len(matrix.faults)} faults")
    print(*sorted(matrix.faults), sep="\n")
    return int(bool(matrix.faults))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *map(int, sys.argv[1:])))
