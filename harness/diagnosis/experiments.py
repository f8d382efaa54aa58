"""Running variations of one failing cell, and telling whether each still shows the same failure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..cells.cell import Cell
from ..errors import ReproMatrixError
from ..execution.pool import work_through
from ..execution.runner import Runner
from ..results.record import Record
from ..verdicts.judge import is_fault
from .drafts import Draft, Trace, materialise

T = TypeVar("T")
FADING = 1e-3  # How much smaller, relative to its result, an error may become and still be the same one.


class OutOfTime(Exception):
    """The time budget is spent."""


def faults(record: Record) -> list[dict[str, Any]]:
    return [output for output in record.evidence.get("outputs", []) if is_fault(output)]


def fault_kind(fault: dict[str, Any]) -> tuple[bool, str]:
    """Cutting a program turns results into inputs and state into arguments, so only gradients are set apart."""
    return fault["role"] == "gradient", fault["mismatch"]["kind"] if fault.get("mismatch") else "values"


def severity(fault: dict[str, Any]) -> float:
    """The error against the result as a whole, so that a last digit in a tiny element does not count."""
    if fault.get("mismatch") or fault["nan"][0] != fault["nan"][1] or fault["inf"][0] != fault["inf"][1]:
        return 1.0
    return float(min(1.0, (fault["max_abs"] or 0) / (fault["magnitude"] or 1e-300)))


def same_failure(original: Record, record: Record) -> bool:
    if record.verdict != original.verdict:
        return False
    if record.verdict == "crashes":
        places = (r.evidence.get("failure", {}).get("function") for r in (original, record))
        return record.signature == original.signature and len(set(places)) == 1
    first = faults(original)[0]
    return any(fault_kind(f) == fault_kind(first) and severity(f) >= FADING * severity(first) for f in faults(record))


def with_settings(cell: Cell, settings: dict[str, Any]) -> Cell:
    """The cell with exactly these settings, the bundle's own aside."""
    meta = cell.bundle.meta.model_copy(update={"settings": {}})
    return replace(cell, bundle=replace(cell.bundle, meta=meta), flag_set=settings)


class Experiments:
    def __init__(self, runner: Runner, cell: Cell, record: Record, seconds: float | None = None) -> None:
        self.runner, self.lab, self.cell, self.record = runner, runner.lab, cell, record
        self.deadline = time.monotonic() + seconds if seconds else None
        self.known: dict[str, Record | None] = {}
        self.isolated: set[str] = set()  # Candidates to be run in a new interpreter.
        self.count = 0

    def run(self, cell: Cell, **details: Any) -> Record:
        left = self.deadline - time.monotonic() if self.deadline else None
        if left is not None and left <= 0:
            raise OutOfTime
        self.count += 1
        return self.runner.measure(cell, timeout=left and min(left, self.lab.settings.timeout), **details)[0]

    def look(self, traced: Trace, draft: Draft) -> dict[str, dict[str, Any]]:
        """Run the draft, and give the figures of each of its outputs in the last call, by name."""
        names, calls = traced.outputs(draft), len(draft.calls)
        record = self.run(materialise(self.runner, self.cell, traced, draft), listed=2 * len(names) * calls)
        paths = {f"out[{index}]" if len(names) > 1 else "out": name for index, name in enumerate(names)}
        outputs = record.evidence.get("outputs", [])
        return {paths[o["path"]]: o for o in outputs if o["path"] in paths and o["call"] == calls - 1}

    def outcome(self, candidate: T, make: Callable[[T], Cell]) -> Record | None:
        """None where the candidate cannot even be written."""
        if repr(candidate) not in self.known:
            try:
                self.known[repr(candidate)] = self.run(make(candidate), isolate=repr(candidate) in self.isolated)
            except ReproMatrixError:
                self.known[repr(candidate)] = None
        return self.known[repr(candidate)]

    def first(
        self, candidates: Sequence[T], make: Callable[[T], Cell], holds: Callable[[Record], bool] | None = None
    ) -> T | None:
        """The first candidate that holds, by default that fails alike. The answer does not depend on the cores."""
        holds = holds or (lambda record: same_failure(self.record, record))
        for start in range(0, len(candidates), self.lab.jobs):
            batch = candidates[start : start + self.lab.jobs]
            for candidate, record in zip(
                batch, work_through(batch, lambda c: self.outcome(c, make), self.lab.jobs), strict=True
            ):
                if record and holds(record):
                    return candidate
        return None
