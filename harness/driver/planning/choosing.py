"""Choosing the one cell that a command about a failure works on."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...core.flags import is_hand_written
from ...core.verdict import COMPARED, FAILING, WORST_FIRST
from ..cells.cell import Cell
from ..environments.releases import Release
from ..errors import InputError, NoAnswer
from ..results.expectations import declared
from ..results.record import Record, Subject
from ..running.obstacles import obstacle
from ..running.runner import Runner
from ..running.variants import without_variants
from .planner import Plan, Planner, nothing_imported


def one_repro(planner: Planner, argument: str) -> Plan:
    """The cells of one repro.

    Of a script's several compiled objects, the first that fails is taken.
    """
    plan = planner.plan([argument])
    runner = planner.runner
    if not (cells := plan.cells):
        raise nothing_imported(plan.not_imported, f"{argument}: there is nothing to work on.")
    names = list(dict.fromkeys(cell.repro for cell in cells))
    if len({cell.bundle.argument for cell in cells}) > 1:
        raise InputError(
            f"{argument} names {len(names)} repros, and this command takes one, such as {names[0]}."
        )
    if len(names) > 1:
        chosen = next(
            (record.repro for record in runner.run(cells) if record.verdict in FAILING), names[0]
        )
        runner.console.say(
            f"{argument} compiles {len(names)} objects; taking {chosen}. "
            "A cell's id chooses another."
        )
        cells = [cell for cell in cells if cell.repro == chosen]
    return replace(plan, cells=cells)


def stored_failures(runner: Runner, cells: list[Cell]) -> Iterator[Cell]:
    """The cells, on each published release where their combination has failed before."""
    by_combination = {cell.combination: cell for cell in cells}
    for record in runner.store.records(Subject.of(cells[0].bundle)):
        is_published = record.env == record.torch
        if record.verdict in FAILING and is_published and record.combination in by_combination:
            yield replace(by_combination[record.combination], release=Release.of(record.torch))


def declared_failures(runner: Runner, cells: list[Cell]) -> Iterator[Cell]:
    expected = cells[0].bundle.meta.expected
    versions = runner.pool.provider.indexes.versions() if expected else []
    for version, cell in itertools.product(
        versions, {cell.combination: cell for cell in cells}.values()
    ):
        moved = replace(cell, release=Release.of(version))
        if declared(expected, moved) in FAILING and not obstacle(moved, runner.pool.machine):
            yield moved


def known_failures(runner: Runner, plan: Plan) -> list[Cell]:
    """The newest cell in which stored results, or else repro.yaml, place a failure.

    It keeps to the command line.
    """
    if plan.overrides.releases or plan.by_id or plan.cells[0].release.patch:
        return []
    cells = list(plan.cells)
    failures = list(stored_failures(runner, cells)) or list(declared_failures(runner, cells))
    return sorted(failures, key=lambda cell: cell.release.order, reverse=True)[:1]


def is_likely_to_fail(runner: Runner, cell: Cell) -> bool:
    stored = runner.stored(cell)
    verdict = stored.verdict if stored else declared(cell.bundle.meta.expected, cell)
    return verdict in FAILING and not obstacle(cell, runner.pool.machine)


def batches_to_try(runner: Runner, plan: Plan) -> list[list[Cell]]:
    """One cell that is likely to fail, and then each release's, the newest first."""
    newest_first = sorted(plan.cells, key=lambda cell: cell.release.order, reverse=True)
    likely = [cell for cell in newest_first if is_likely_to_fail(runner, cell)]
    by_release: dict[Release, list[Cell]] = {}
    for cell in newest_first:
        by_release.setdefault(cell.release, []).append(cell)
    return [likely[:1] or known_failures(runner, plan), *by_release.values()]


def representative_cell(runner: Runner, plan: Plan) -> tuple[Cell, Record]:
    """A failing cell on the newest release that has one; else the one that differs most."""
    seen: list[tuple[Cell, Record]] = []
    for batch in filter(None, batches_to_try(runner, plan)):
        seen += zip(batch, runner.run(batch), strict=True)
        if failing := [pair for pair in seen if pair[1].verdict in FAILING]:
            return without_variants(runner.store.folder, *failing[0])
    ran = [pair for pair in seen if pair[1].verdict in COMPARED]
    if not ran:
        record = min(
            (record for _, record in seen), key=lambda record: WORST_FIRST.index(record.verdict)
        )
        raise NoAnswer(
            f"Nothing was compared. The verdict on {record.id} is {record.verdict}. {record.reason}"
        )
    cell, record = min(
        ran,
        key=lambda pair: (
            pair[1].given_verdict != "inconclusive",
            pair[1].given_verdict != "rounding",
        ),
    )
    cell = replace(cell, variation=None)
    return cell, runner.measurer.measure(cell)[0] if record.evidence.is_of_variant else record


def require_bundle(cell: Cell, record: Record) -> None:
    """It is for the commands that work on the bundle in which a verdict shows."""
    cell.bundle.require_files()
    if record.evidence.is_of_script:
        raise NoAnswer(
            "This command needs a recorded bundle, "
            f"and the result ({record.verdict}) appears only when the whole "
            f"script runs. Attach {cell.bundle.argument} itself. {record.reason}"
        )


def require_compiler(cell: Cell) -> None:
    """It is for the commands that rewrite a program, which would leave a hand-written candidate
    behind.
    """
    if is_hand_written(cell.settings):
        raise NoAnswer(
            f"{cell.repro} has a hand-written candidate, "
            "and this command works only for torch.compile. "
            "`run` saves the input that fails as a bundle."
        )


def failing_cell(runner: Runner, plan: Plan) -> tuple[Cell, Record]:
    cell, record = representative_cell(runner, plan)
    if record.verdict not in FAILING:
        raise NoAnswer(
            f"{cell.repro} neither diverges nor crashes here ({record.id}: {record.verdict}). "
            "Name a release where it fails with --torch; `repromatrix bisect` finds them."
        )
    require_compiler(cell)
    return cell, record
