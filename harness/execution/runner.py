"""Running cells: reuse what is stored, run the rest, judge each, and confirm what is new."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cells.cell import Cell
from ..config.bundle import own_files
from ..environments.environment import Environment
from ..errors import MachineError
from ..files import digest_of, file_digest
from ..results.record import Record, Subject
from ..results.store import Store
from ..verdicts.expectations import is_surprise
from ..verdicts.judge import Judgement, judge
from ..verdicts.verdict import CLEAN, FAILING, TRANSIENT
from .lab import Lab
from .pool import work_through
from .task import GIB, Outcome, Task
from .variables import ignored_variables, toolchain_variables
from .versions import collect_versions

FLAKY_RUNS = 4  # Further runs of a failure that did not repeat at once.
OWN_FRAMES = re.compile(r'(?m)^(  File "[^"]*/(harness|repromatrix)/worker/.*|Extension modules: .*)\n?')


@functools.cache
def judging_code() -> str:
    """A change to how cells are run or judged makes every stored result stale."""
    root = Path(__file__).resolve().parent.parent
    folders = ("worker", "worker/internals", "worker/rounding", "verdicts")
    return digest_of([file_digest(path) for folder in folders for path in sorted((root / folder).glob("*.py"))])


@dataclass(frozen=True)
class Measuring:
    trials: int = 0
    tolerance: dict[str, float] | None = None
    force: bool = False


class Runner:
    def __init__(self, lab: Lab, store: Store, measuring: Measuring | None = None) -> None:
        self.lab, self.store, self.measuring = lab, store, measuring or Measuring()
        self.machine = lab.machine.description
        measured = (self.measuring.trials, self.measuring.tolerance)
        self.context = digest_of(self.machine["id"], judging_code(), measured, toolchain_variables())

    def key(self, cell: Cell, environment: Environment | None) -> str | None:
        if environment is None:
            return None
        return digest_of(cell.bundle.digest, environment.identity, cell.device, cell.dtype, cell.settings, self.context)

    def program(self, cell: Cell) -> dict[str, Any]:
        bundle = cell.bundle
        weights = digest_of(bundle.digest, cell.settings.get("torch.default_dtype"))
        return {
            "folder": str(
                self.lab.reachable(bundle.folder, own_files(bundle.folder) if self.lab.settings.sandbox else [])
            ),
            "device": cell.device,
            "dtype": cell.dtype,
            "settings": cell.settings,
            "train": bundle.meta.train,
            "grad": bundle.meta.grad,
            "seed": bundle.meta.seed,
            "weights_cache": str(self.lab.root / "weights" / f"{weights}.pt"),
        }

    def task(
        self, cell: Cell, kind: str = "cell", isolate: bool = False, timeout: float | None = None, **details: Any
    ) -> Task:
        alone = isolate or self.lab.settings.isolate
        job = {
            "kind": kind,
            "program": self.program(cell),
            "trials": 0 if isolate else self.measuring.trials,
            "tolerance": self.measuring.tolerance,
            "shared": None if alone else str(self.lab.scratch / "shared"),
            **details,
        }
        return Task(
            cell.release,
            job,
            cell.requirements,
            cell.settings.get("env", {}),
            compiles=kind == "bisector" or (kind == "cell" and cell.settings.get("backend", "inductor") == "inductor"),
            gpu=cell.device == "cuda",
            isolate=isolate,
            threads=cell.settings.get("threads", 1),
            memory=GIB + 6 * cell.bundle.size,
            timeout=timeout,
        )

    def record(self, cell: Cell, judgement: Judgement, environment: Environment | None = None, **more: Any) -> Record:
        return Record(
            *(cell.repro, cell.env, cell.torch, cell.device, cell.dtype, cell.flags),
            judgement.verdict,
            judgement.reason,
            cell.bundle.digest,
            self.machine,
            None if judgement.verdict in TRANSIENT else self.key(cell, environment),
            judgement.signature,
            cell.flag_set,
            cell.settings,
            environment.summary if environment else {},
            finished=round(time.time(), 3),
            **more,
        )

    def obstacle(self, cell: Cell) -> Judgement | None:
        """What rules a cell out before anything is installed."""
        if cell.device == "cuda" and not self.lab.machine.gpus:
            return Judgement("skipped", "this machine has no CUDA GPU, and a CPU run says nothing about one")
        if not self.lab.machine.compiler and cell.settings.get("backend", "inductor") == "inductor":
            return Judgement("error", "there is no C++ compiler, which inductor needs. Install g++, or set CXX")
        return None

    def measure(self, cell: Cell, isolate: bool = False, **details: Any) -> tuple[Record, str | None]:
        """Run one cell without storing it. Also returns the code that was generated."""
        if obstacle := self.obstacle(cell):
            return self.record(cell, obstacle), None
        outcome = self.lab.perform(self.task(cell, isolate=isolate, **details))
        judgement = judge(outcome, cast=cell.dtype != "native")
        environment = self.lab.provider.described(cell.release, cell.requirements)
        if judgement.reason.startswith("the compile cache is damaged") and environment and not isolate:
            damaged = re.findall(r"(/[^\n:'\"]+\.so)\b", str((outcome.result or {}).get("failure", {}).get("message")))
            self.lab.cache_for(environment, cell.settings.get("env", {})).discard(damaged)
            return self.measure(cell, isolate=True, **details)
        code = outcome.folder / "output_code.py" if outcome.folder else None
        text = code.read_text(errors="replace") if code and code.is_file() and not code.is_symlink() else None
        if outcome.folder and "failing_trial" in (outcome.result or {}) and not isolate:
            self.store.save_trial_input(cell.repro, outcome.folder / "trial_input.pt")
        self.lab.discard(outcome)
        evidence = self.evidence(outcome, judgement)
        return self.record(cell, judgement, environment, evidence=evidence, seconds=outcome.seconds), text

    def evidence(self, outcome: Outcome, judgement: Judgement) -> dict[str, Any]:
        evidence = {key: value for key, value in (outcome.result or {}).items() if key != "protocol"}
        evidence.update(peak_memory=outcome.peak_memory, isolated=self.lab.settings.isolate)
        if self.measuring.tolerance:
            evidence["tolerance"] = self.measuring.tolerance
        if outcome.result is None:
            evidence.update(stage=outcome.stage, status=outcome.status, log=OWN_FRAMES.sub("", outcome.log))
        return evidence

    def stored(self, cell: Cell) -> Record | None:
        key = self.key(cell, self.lab.provider.described(cell.release, cell.requirements))
        record = self.store.find(cell.id, self.machine["id"])
        if self.measuring.force or record is None or key is None or record.key != key:
            return None
        return (
            None if self.lab.settings.isolate and not record.evidence.get("isolated") else replace(record, cached=True)
        )

    def settle(self, cell: Cell) -> Record | None:
        """The cell's record, if it can be had without running anything."""
        if obstacle := self.obstacle(cell):
            record, old = self.record(cell, obstacle), self.store.find(cell.id, self.machine["id"])
            if old and replace(old, finished=record.finished) == record:
                return replace(old, cached=old.verdict == "skipped")
            return self.store.save(record)
        return self.stored(cell)

    def run_one(self, cell: Cell) -> Record:
        record, code = self.measure(cell)
        if code and record.verdict in FAILING:
            self.store.save_code(record, code)
        return self.store.save(record)

    def run(self, cells: Sequence[Cell]) -> list[Record]:
        for bundle in {cell.repro: cell.bundle for cell in cells}.values():
            self.store.save_subject(Subject.of(bundle))
        records = {cell.id: self.settle(cell) for cell in cells}
        pending = [cell for cell in cells if records[cell.id] is None]
        if pending:
            if ignored := ignored_variables():
                self.lab.console.note(
                    f"Not passed on to workers: {', '.join(ignored)}. A flag set's `env` sets variables."
                )
            self.install_ahead(pending)
            with self.lab.console.progress(len(pending)) as advance:

                def work(cell: Cell) -> None:
                    record = records[cell.id] = self.run_one(cell)
                    advance(f"{record.verdict:<10} {record.id}")

                work_through(
                    self.longest_first(pending), work, self.lab.jobs, family, lambda c: self.lab.prepare(self.task(c))
                )
        done = [record for cell in cells if (record := records[cell.id])]
        collect_versions(self.lab, self.store, cells, done)
        return done

    def longest_first(self, cells: list[Cell]) -> list[Cell]:
        """Each repro's first flag set goes before any second one, which can then reuse its eager side."""
        seen: dict[tuple[Any, ...], int] = {}
        rank = {}
        for cell in cells:
            group = (cell.repro, cell.release, cell.device, cell.dtype)
            rank[cell.id] = seen[group] = seen.get(group, -1) + 1
        releases = list(dict.fromkeys(cell.release for cell in cells))
        narrow = ("bfloat16", "float16")
        return sorted(
            cells, key=lambda c: (releases.index(c.release), rank[c.id], c.dtype not in narrow, -c.bundle.size)
        )

    def install_ahead(self, cells: Sequence[Cell]) -> None:
        needed = {(cell.release, cell.requirements): cell.repro for cell in cells}
        for (release, requirements), repro in needed.items():
            self.lab.provider.approve(release, requirements, repro)

        def install() -> None:
            for release, requirements in needed:
                with contextlib.suppress(MachineError):
                    if not self.lab.stopped:
                        self.lab.provider.get(release, requirements)

        threading.Thread(target=install, daemon=True).start()

    def confirm(self, cells: Sequence[Cell], records: Sequence[Record]) -> list[Record]:
        """Repeat one undeclared failure for each repro and release, in a new interpreter with an empty cache."""
        groups: dict[tuple[str, str], list[tuple[Cell, Record]]] = {}
        for cell, record in zip(cells, records, strict=True):
            if is_surprise(record, cell.bundle.meta.expected):
                groups.setdefault((cell.repro, cell.env), []).append((cell, record))
        doubtful = [group[0] for group in groups.values() if all(record.confirmed is None for _, record in group)]
        if doubtful:
            self.lab.console.say(f"Confirming {len(doubtful)} in a new interpreter with an empty cache ...")
        repeated = {
            record.id: record for record in work_through(doubtful, lambda pair: self.repeat(*pair), self.lab.jobs)
        }
        return [repeated.get(record.id, record) for record in records]

    def repeat(self, cell: Cell, record: Record) -> Record:
        def shows() -> bool | None:
            again = self.measure(cell, isolate=True, trials=record.evidence.get("failing_trial", 0))[0]
            return again.verdict == record.verdict if again.verdict in CLEAN | FAILING else None

        first = shows()
        if first is None:
            return record
        runs = [True, first, *(() if first else (shows() for _ in range(FLAKY_RUNS - 1)))]
        shown, total = runs.count(True), len(runs) - runs.count(None)
        reason = record.reason if first else f"flaky, seen in {shown} of {total} runs: {record.reason}"
        return self.store.save(replace(record, confirmed=first, repeats=[shown, total], reason=reason, cached=False))


def family(cell: Cell) -> tuple[Any, ...]:
    return cell.release, cell.requirements, repr(cell.settings.get("env")), cell.device
