"""Check the CUDA path within a time limit: nox -s gpu -- [--python PATH] [--device
triton-interpreter]

The report is written after each check. The same command goes on with those that are left, until the
code changes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repromatrix.core.files import write_atomically
from repromatrix.driver.environments.environment import identify
from repromatrix.driver.environments.machine import cores, detect
from repromatrix.driver.files import digest_of, own_code, read_json, write_json

from .common import COMMAND, PROGRAMS, RELEASE, ROOT, interpreter, with_bytecode
from .gpu_checks import CHECKS, GpuCheck, LibraryCall

SECONDS = 540  # It leaves a minute of ten for installing.
CORES_FOR_A_CHECK = 2
MOST_AT_ONCE = 4  # They share one card.
DOCTOR = "doctor"
NAMES = [DOCTOR, *(check.name for check in CHECKS)]
UNFINISHED = 3  # The exit status.


@dataclass(frozen=True)
class Row:
    is_right: bool
    detail: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Progress:
    key: str  # Of the code, the machine and the options.
    rows: dict[str, Row] = field(default_factory=dict)


@dataclass(frozen=True)
class Session:
    python: str
    device: str
    deadline: float

    def answer(self, command: list[str], cwd: Path, **variables: str) -> Any:
        """Raises TimeoutExpired at the deadline. Workers end with the process that started them."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise subprocess.TimeoutExpired(command, 0)
        variables = {**with_bytecode(), **variables}
        done = subprocess.run(
            command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=left
        )
        if not done.stdout.strip():
            raise RuntimeError(done.stderr[-1500:])
        return json.loads(done.stdout)

    def product(self, *arguments: str, cwd: Path) -> Any:
        return self.answer(
            [*COMMAND, *arguments, "--python", self.python, "--device", self.device, "--json"], cwd
        )

    def doctor(self, folder: Path) -> tuple[bool, str]:
        checks = self.product("doctor", cwd=folder)["checks"]
        failed = [f"{one['name']}: {one['detail']}" for one in checks if not one["ok"]]
        return not failed, " ".join(failed) or f"All {len(checks)} checks pass."

    def verdicts(self, check: GpuCheck, folder: Path) -> list[tuple[str, str]]:
        if isinstance(check, LibraryCall):
            device = "cuda" if self.device == "cuda" else "cpu"
            command = [self.python, str(PROGRAMS / "gpu_library.py"), check.name, device]
            return [self.answer(command, folder, PYTHONPATH=str(ROOT))]
        cells = self.product("run", *check.write(folder), "--no-script", cwd=folder)["cells"]
        return [(cell["verdict"], cell["reason"]) for cell in cells]

    def judged(self, check: GpuCheck, folder: Path) -> tuple[bool, str]:
        if isinstance(check, LibraryCall) and check.needs_gpu and self.device != "cuda":
            return True, "Left out, since it needs a GPU."
        found = self.verdicts(check, folder)
        is_right = bool(found) and all(verdict in check.right for verdict, _ in found)
        return is_right, " ".join(f"{verdict}: {reason}" for verdict, reason in found)

    def run(self, check: GpuCheck | None) -> Row | None:
        """None stands for `doctor`, and is returned once the time is up."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                is_right, detail = (
                    self.judged(check, Path(folder)) if check else self.doctor(Path(folder))
                )
            except subprocess.TimeoutExpired:
                return None
            except (RuntimeError, ValueError) as error:
                is_right, detail = False, f"It gave no answer: {error}"
        return Row(is_right, " ".join(detail.split()), round(time.monotonic() - started, 1))


def summary_of(rows: dict[str, Row], device: str) -> str:
    wrong = sum(not row.is_right for row in rows.values())
    counts = f"{len(rows) - wrong} right, {wrong} wrong and {len(NAMES) - len(rows)} not run yet."
    return (
        f"On a GPU: {counts}"
        if device == "cuda"
        else f"Rehearsed on {device}, which clears no GPU: {counts}"
    )


def render(rows: dict[str, Row], device: str, machine: str) -> str:
    lines = [
        summary_of(rows, device),
        "",
        machine,
        "",
        "| check | | seconds | detail |",
        "|---|---|---|---|",
    ]
    for name in NAMES:
        if row := rows.get(name):
            detail = row.detail.replace("|", "&#124;")
            lines.append(
                f"| {name} | {'ok' if row.is_right else '**wrong**'} | "
                f"{row.seconds:.0f} | {detail} |"
            )
        else:
            lines.append(f"| {name} | not run yet | | |")
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", help=f"an interpreter that has torch; otherwise {RELEASE} is installed"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to stop")
    parser.add_argument(
        "--output", type=Path, default=Path("results/gpu.md"), help="its progress is kept beside it"
    )
    return parser.parse_args()


def main() -> None:
    given = parse_arguments()
    deadline = time.monotonic() + given.seconds
    python = (
        os.path.abspath(shutil.which(given.python) or given.python)
        if given.python
        else interpreter()
    )
    session = Session(python, given.device, deadline)
    machine = detect().description
    described = f"{machine['gpu'] or machine['cpu']}; torch {identify(python)['torch']}"
    key = digest_of(own_code(), repr(CHECKS), given.device, described)
    saved = given.output.with_suffix(".json")
    progress = read_json(saved, Progress)
    rows = progress.rows if progress and progress.key == key else {}

    def keep(name: str, row: Row | None) -> None:
        if row:
            rows[name] = row
            print(
                f"{'ok   ' if row.is_right else 'WRONG'} {name} ({row.seconds:.0f} s): "
                f"{row.detail[:300]}",
                flush=True,
            )
        write_json(saved, Progress(key, rows))
        write_atomically(given.output, render(rows, given.device, described).encode())

    if DOCTOR not in rows or not rows[DOCTOR].is_right:  # Every pass rests on it.
        keep(DOCTOR, session.run(None))
    can_run = DOCTOR in rows and not rows[DOCTOR].detail.startswith("environment")
    pending = [check for check in CHECKS if check.name not in rows and can_run]
    with ThreadPoolExecutor(min(MOST_AT_ONCE, max(cores() // CORES_FOR_A_CHECK, 2))) as threads:
        running = {threads.submit(session.run, check): check for check in pending}
        try:
            for finished in as_completed(running):
                keep(running[finished].name, finished.result())
        finally:
            threads.shutdown(cancel_futures=True)
    print(f"{summary_of(rows, given.device)} Report: {given.output}")
    if not all(row.is_right for row in rows.values()):
        sys.exit(1)
    if len(rows) < len(NAMES):
        print("The time is up. Run the same command again to go on.")
        sys.exit(UNFINISHED)


if __name__ == "__main__":
    main()
