"""Repeating a failure on stock torch, in a new interpreter with an empty cache."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.verdict import CLEAN, FAILING
from ...core.words import count
from ..cells.cell import Cell
from ..results.expectations import is_surprise
from ..results.record import Record
from .measuring import Measurer
from .runner import Runner
from .scheduling import work_through
from .variants import without_variants
from .with_script import verdict_on_stock_torch

FLAKY_RUNS = 4  # Further runs of a failure that did not repeat at once.


def shows_again(measurer: Measurer, cell: Cell, record: Record) -> bool | None:
    """None where the run could not say."""
    if record.evidence.is_of_script:
        verdict = verdict_on_stock_torch(measurer, replace(cell, variation=None))
    else:
        alone = without_variants(measurer.results, cell, record)[0]
        verdict = measurer.measure(alone, measurer.jobs.cell_task(alone, isolate=True))[0].verdict
    return verdict == record.verdict if verdict in CLEAN | FAILING else None


def as_confirmed(record: Record) -> Record:
    return replace(record, confirmed=True, repeats=[2, 2], cached=False)


def repeated(measurer: Measurer, cell: Cell, record: Record) -> Record:
    """The record comes back unchanged where the first run could not say."""
    first = shows_again(measurer, cell, record)
    if first is None:
        return record
    if first:
        return as_confirmed(record)
    runs = [True, False, *(shows_again(measurer, cell, record) for _ in range(FLAKY_RUNS - 1))]
    shown = runs.count(True)
    total = len(runs) - runs.count(None)
    reason = f"The failure is flaky: it showed in {shown} of {total} runs. {record.reason}"
    return replace(record, confirmed=False, repeats=[shown, total], reason=reason, cached=False)


def confirm_each_repro(runner: Runner, failures: Sequence[tuple[Cell, Record]]) -> list[Record]:
    """Repeats one failure for each repro and release, and stores what that shows."""
    groups: dict[tuple[str, str], list[tuple[Cell, Record]]] = {}
    for cell, record in failures:
        groups.setdefault((cell.repro, cell.env), []).append((cell, record))
    doubtful = [
        group[0]
        for group in groups.values()
        if all(record.confirmed is None for _, record in group)
    ]
    if doubtful:
        runner.console.say(
            f"Repeating {count(len(doubtful), 'failure')} in a new process with an empty cache ..."
        )

    def repeat(failure: tuple[Cell, Record]) -> Record:
        cell, record = failure
        again = repeated(runner.measurer, cell, record)
        return record if again is record else runner.store.save(again)

    return work_through(doubtful, repeat, runner.pool.jobs)


def confirm_surprises(
    runner: Runner, cells: Sequence[Cell], records: Sequence[Record]
) -> list[Record]:
    """Those are the failures that repro.yaml does not declare. It returns all the records."""
    pairs = zip(cells, records, strict=True)
    surprises = [
        (cell, record) for cell, record in pairs if is_surprise(record, cell.bundle.meta.expected)
    ]
    confirmed = {record.id: record for record in confirm_each_repro(runner, surprises)}
    return [confirmed.get(record.id, record) for record in records]


def run_and_confirm(runner: Runner, cells: Sequence[Cell]) -> list[Record]:
    return confirm_surprises(runner, cells, runner.run(cells))
