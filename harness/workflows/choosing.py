"""Choosing the one cell that a command about a failure works on."""

from dataclasses import replace

from ..cells.cell import Cell
from ..core.verdict import COMPARED, FAILING, WORST_FIRST
from ..environments.releases import Release
from ..errors import InputError, NoAnswer
from ..hosts.execution.obstacles import obstacle
from ..hosts.execution.runner import Runner
from ..results.expectations import declared
from ..results.record import Record, Subject
from .planning import Plan, Planner, nothing_imported


def one_repro(planner: Planner, argument: str) -> Plan:
    """The cells of one repro. Of a script's several compiled objects, the first that fails is taken."""
    plan = planner.plan([argument])
    runner = planner.runner
    if not (cells := plan.cells):
        raise nothing_imported(plan.not_imported, f"{argument}: there is nothing to work on.")
    names = list(dict.fromkeys(cell.repro for cell in cells))
    if len({cell.bundle.argument for cell in cells}) > 1:
        raise InputError(f"{argument} names {len(names)} repros, and this command takes one, such as {names[0]}.")
    if len(names) > 1:
        chosen = next((record.repro for record in runner.run(cells) if record.verdict in FAILING), names[0])
        runner.console.say(f"{argument} compiles {len(names)} objects; taking {chosen}. A cell's id chooses another.")
        cells = [cell for cell in cells if cell.repro == chosen]
    return replace(plan, cells=cells)


def known_failures(runner: Runner, plan: Plan) -> list[Cell]:
    """Where stored results, or else repro.yaml, place a failure. Axes from the command line are kept to."""
    if plan.overrides.releases or plan.by_id:
        return []
    first = plan.cells[0]
    combinations = {cell.combination: cell for cell in plan.cells}
    stored = [r for r in runner.store.records(Subject.of(first.bundle)) if r.verdict in FAILING and r.env == r.torch]
    failed = [record for record in stored if record.combination in combinations]
    found = [replace(combinations[record.combination], release=Release.of(record.torch)) for record in failed]
    if not found and first.bundle.meta.expected:
        offered = [Release.of(version) for version in runner.pool.provider.indexes.versions()]
        tried = (replace(cell, release=release) for release in offered for cell in combinations.values())
        found = [
            c
            for c in tried
            if declared(first.bundle.meta.expected, c) in FAILING and not obstacle(c, runner.pool.machine)
        ]
    return sorted(found, key=lambda cell: cell.release.order, reverse=True)[:1]


def representative_cell(runner: Runner, plan: Plan) -> tuple[Cell, Record]:
    """A failing cell on the newest release that has one; else the one that differs most."""
    cells = plan.cells
    expected = plan.cells[0].bundle.meta.expected
    newest_first = sorted(cells, key=lambda cell: cell.release.order, reverse=True)
    known = [(c, r.verdict if (r := runner.stored(c)) else declared(expected, c)) for c in newest_first]
    likely = [cell for cell, verdict in known if verdict in FAILING and not obstacle(cell, runner.pool.machine)]
    seen: list[tuple[Cell, Record]] = []
    releases = dict.fromkeys(cell.release for cell in newest_first)
    rounds = [
        likely[:1] or known_failures(runner, plan),
        *([c for c in cells if c.release == release] for release in releases),
    ]
    for batch in filter(None, rounds):
        seen += zip(batch, runner.run(batch), strict=True)
        if failing := [pair for pair in seen if pair[1].verdict in FAILING]:
            return failing[0]
    ran = [pair for pair in seen if pair[1].verdict in COMPARED]
    if not ran:
        record = min((record for _, record in seen), key=lambda record: WORST_FIRST.index(record.verdict))
        raise NoAnswer(f"{record.id}: {record.verdict}: {record.reason}")
    return min(ran, key=lambda pair: (pair[1].verdict != "inconclusive", pair[1].verdict != "rounding"))


def require_bundle(cell: Cell, record: Record) -> None:
    """For the commands that work on the bundle in which a verdict shows."""
    cell.bundle.require_files()
    if record.evidence.is_of_script:
        raise NoAnswer(
            f"{cell.bundle.argument} has no bundle that shows this, which this needs: only the script as written does "
            f"({record.verdict}: {record.reason}). The script itself is the repro."
        )


def failing_cell(runner: Runner, plan: Plan) -> tuple[Cell, Record]:
    cell, record = representative_cell(runner, plan)
    if record.verdict not in FAILING:
        raise NoAnswer(
            f"{cell.repro} neither diverges nor crashes here ({record.id}: {record.verdict}). "
            "Name a release where it fails with --torch; `repromatrix bisect` finds them."
        )
    require_bundle(cell, record)
    return cell, record
