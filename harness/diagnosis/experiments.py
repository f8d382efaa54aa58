"""Running variations of one failing cell, and telling whether each still shows the same failure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..cells.cell import Cell
from ..core import policy
from ..core.evidence import Output
from ..core.flags import Settings
from ..core.jobs import LISTED
from ..errors import ReproMatrixError
from ..hosts.execution.runner import Runner
from ..hosts.execution.scheduling import work_through
from ..results.record import Record
from .reductions import Reduction, Trace, materialise

T = TypeVar("T")


class OutOfTime(Exception):
    """The time budget is spent."""


def fault_kind(fault: Output) -> tuple[bool, str]:
    """Cutting a program turns results into inputs and state into arguments, so only gradients are set apart."""
    return fault.role == "gradient", fault.kind


def relative_size(fault: Output) -> float:
    """The error against the result as a whole, so that a last digit in a tiny element does not count."""
    found = fault.differences
    return min(1.0, (found.max_abs or 0) / (found.magnitude or 1e-300)) if found and found.alike_finite else 1.0


def same_failure(original: Record, record: Record) -> bool:
    if record.verdict != original.verdict:
        return False
    if record.verdict == "crashes":
        places = {r.evidence.failure.function if r.evidence.failure else None for r in (original, record)}
        return record.signature == original.signature and len(places) == 1
    first = original.evidence.faults[0]
    alike = (fault for fault in record.evidence.faults if fault_kind(fault) == fault_kind(first))
    return any(relative_size(fault) >= policy.FADING_ERROR * relative_size(first) for fault in alike)


def with_settings(cell: Cell, settings: Settings) -> Cell:
    """The cell with exactly these settings, the bundle's own aside."""
    meta = cell.bundle.meta.model_copy(update={"settings": {}})
    return replace(cell, bundle=replace(cell.bundle, meta=meta), flag_set=settings)


class Experiments:
    def __init__(self, runner: Runner, cell: Cell, record: Record, seconds: float | None = None) -> None:
        self.runner, self.pool, self.cell, self.record = runner, runner.pool, cell, record
        self.deadline = time.monotonic() + seconds if seconds else None
        self.known: dict[str, Record | None] = {}
        self.isolated: set[str] = set()  # Candidates to be run in a new interpreter.
        self.count = 0

    def run(self, cell: Cell, isolate: bool = False, listed: int = LISTED) -> Record:
        left = self.deadline - time.monotonic() if self.deadline else None
        if left is not None and left <= 0:
            raise OutOfTime
        self.count += 1
        task = self.runner.cell_task(cell, isolate, listed=listed)
        return self.runner.measure(cell, replace(task, timeout=left and min(left, self.pool.settings.timeout)))[0]

    def measure_outputs(self, traced: Trace, reduction: Reduction) -> dict[str, Output]:
        """Run the reduction, and give the figures of each of its outputs in the last call, by name."""
        names, calls = traced.outputs(reduction), len(reduction.calls)
        record = self.run(materialise(self.runner, self.cell, traced, reduction), listed=2 * len(names) * calls)
        paths = {f"out[{index}]" if len(names) > 1 else "out": name for index, name in enumerate(names)}
        return {paths[o.path]: o for o in record.evidence.outputs if o.path in paths and o.call == calls - 1}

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
        for start in range(0, len(candidates), self.pool.jobs):
            batch = candidates[start : start + self.pool.jobs]
            for candidate, record in zip(
                batch, work_through(batch, lambda c: self.outcome(c, make), self.pool.jobs), strict=True
            ):
                if record and holds(record):
                    return candidate
        return None
