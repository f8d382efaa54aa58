"""`verify --vary`: whether a fix also holds on the inputs around the reported one."""

from collections.abc import Sequence
from dataclasses import replace

from ...core import variant_words
from ...core.flags import is_hand_written
from ...core.verdict import CLEAN, FAILING, INCOMPLETE
from ...core.words import sentences
from .. import errors
from ..cells.cell import Cell
from ..environments.releases import Release
from ..results.findings import Verification
from ..results.record import Record
from ..running.confirming import run_and_confirm
from ..running.runner import Runner
from ..running.variants import without_variants


def as_reported(cell: Cell) -> Cell:
    """The fix is judged on the reported input first.

    A kernel's fault, though, may show only on its variants.
    """
    return cell if is_hand_written(cell.settings) else replace(cell, variation=None)


def with_neighbours(
    runner: Runner, found: Verification, cells: Sequence[Cell], before: Release | None
) -> Verification:
    """`cells` are those that passed, with their variation.

    `before` is the release without the fix.
    """
    if not any(cell.variation for cell in cells):
        return found
    records = run_and_confirm(runner, cells)
    by_id = {record.id: record for record in records}
    found = replace(found, records=[by_id.get(record.id, record) for record in found.records])
    for cell, record in zip(cells, records, strict=True):
        if record.verdict in FAILING:
            return with_failing_neighbour(runner, found, cell, record, before)
    if unanswered := [record for record in records if record.verdict in INCOMPLETE]:
        reason = sentences(
            found.reason, "The inputs around it could not be judged.", unanswered[0].reason
        )
        return replace(found, finding="could not tell", reason=reason, status=errors.INCOMPLETE)
    tried = [record.evidence.variants for record in records if record.evidence.variants]
    summary = (
        variant_words.summary(tried[0])
        if tried
        else "It has no bundle whose input could be varied."
    )
    return replace(found, reason=sentences(found.reason, summary))


def with_failing_neighbour(
    runner: Runner, found: Verification, cell: Cell, record: Record, before: Release | None
) -> Verification:
    failed = replace(found, status=errors.FINDING, last_failing=cell.env, first_clean=None)
    if before is None:
        return replace(failed, finding="new failure", reason=record.reason)
    neighbour = without_variants(runner.store.folder, cell, record)[0]
    earlier = runner.measurer.measure(replace(neighbour, release=before))[0].verdict
    if earlier in CLEAN:
        opening = (
            f"The reported input is fixed, but a nearby one that passes on {before.name} now fails."
        )
        return replace(failed, finding="new failure", reason=sentences(opening, record.reason))
    there = f"That input fails on {before.name} too." if earlier in FAILING else None
    opening = "The fix mends the reported input, and misses a nearby one."
    return replace(failed, finding="still failing", reason=sentences(opening, record.reason, there))
