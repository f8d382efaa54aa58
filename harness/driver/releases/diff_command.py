"""`diff`: the cells of two sides, and the whole runs of the scripts that it is given."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...core.serial import Json
from ...core.verdict import CLEAN
from .. import errors
from ..cells.cell import Cell
from ..environments.releases import Release
from ..errors import InputError
from ..planning.planner import Planner
from ..reports.write import load_results, write_reports
from ..results.record import Record
from ..results.store import Store
from ..running.confirming import run_and_confirm
from ..sources.arguments import Arguments
from ..whole_runs import sides as run_sides
from ..whole_runs.command import RunsReport, compare_script, scripts_of
from . import diff as cell_diff
from .commands import named_releases
from .diff import CellChange
from .eager_elements import compare_elements


@dataclass(frozen=True)
class SidesCompared:
    changes: list[CellChange] = field(default_factory=list)
    runs: list[RunsReport] = field(default_factory=list)
    is_whole: bool = True  # Whether every argument could be imported.
    # Of the scripts that needed no cells. Their runs say all that these do.
    changes_of_scripts: list[CellChange] = field(default_factory=list)

    def to_json(self) -> Json:
        return {
            "changes": [one.to_json() for one in (*self.changes_of_scripts, *self.changes)],
            "runs": [report.summary for report in self.runs],
        }

    def to_text(self) -> str:
        texts = [cell_diff.to_text(self.changes)] if self.changes else []
        texts += [report.to_text() for report in self.runs]
        return "\n".join(texts) or "Nothing could be compared."

    @property
    def status(self) -> int:
        statuses = {report.status for report in self.runs}
        if self.changes or not self.runs:
            statuses.add(cell_diff.exit_status(self.changes))
        if not self.is_whole:
            statuses.add(errors.INCOMPLETE)
        return errors.FINDING if errors.FINDING in statuses else max(statuses)


def diff(planner: Planner, names: Sequence[str], arguments: Sequence[str]) -> SidesCompared:
    """A results folder is only read. Any other side is run."""
    is_mode = set(names) == run_sides.EAGER_AND_COMPILED
    folders = [] if is_mode else [name for name in names if Path(name).is_dir()]
    if missing := [name for name in names if "/" in name and name not in folders]:
        raise InputError(f"{missing[0]}: there is no such results folder.")
    if folders:
        return with_folders(planner, names, folders, arguments)

    kind = run_sides.kind_of_sides(planner, names)
    run_sides.refuse_options(planner, kind)
    axes = planner.axes()
    request = planner.request(axes, arguments)
    axes.check()
    if kind == "releases":
        return of_releases(planner, releases_of(planner, names), request, bool(arguments))

    scripts = scripts_of(planner, request) if arguments else {}
    if not scripts or not request.without(scripts).is_empty:
        raise InputError(
            f"{names[0]} and {names[1]} are compared on scripts, such as train.py. "
            "For a bundle, use `repromatrix run`."
        )
    sides = run_sides.other_sides(planner, kind, names)
    return SidesCompared(runs=[compare_script(planner, one, sides) for one in scripts.values()])


def releases_of(planner: Planner, names: Sequence[str]) -> list[Release]:
    """A patch is laid over the last."""
    option = "neither a results folder nor a release"
    *others, last = (named_releases(planner, option, [name])[-1] for name in names)
    last = last.with_patch(planner.patch) if planner.patch else last
    planner.apply_patch([last])
    return [*others, last]


def has_further_combinations(planner: Planner) -> bool:
    """Says whether the user has asked for more than the one on which whole runs are compared."""
    overrides, file = planner.overrides, planner.matrix.file
    devices = overrides.devices or file.devices or ()
    flag_sets = overrides.flags or file.flags or ()
    dtypes = set(overrides.dtypes or file.dtypes or ()) - {"native"}
    return len(devices) > 1 or len(flag_sets) > 1 or bool(dtypes)


def needs_cells(planner: Planner, report: RunsReport) -> bool:
    """Recording a script takes long, and is of use only for a report or for other combinations."""
    evidence = report.compared.evidence
    runs = evidence.before, evidence.after
    has_ranks = planner.nproc or any(run.is_distributed for run in runs)
    fails_at_once = any(run.has_failed and not run.events for run in runs)
    if has_ranks or fails_at_once:
        return True
    if not any(run.compiles for run in runs):
        return False
    records = report.compared.records
    all_pass = all(record and record.verdict in CLEAN for record in records)
    return not all_pass or has_further_combinations(planner)


def change_of_script(report: RunsReport) -> CellChange:
    """The whole runs have compared eager's answers."""
    before, after = report.compared.records
    in_step = report.compared.evidence.in_step
    eager = None
    if in_step is None or (in_step.is_complete and not in_step.differences):
        eager = "rounding" if in_step and in_step.rounded else "same"
    elif any(one.kind != "undecided" for one in in_step.differences):
        eager = "changed"
    return CellChange(before, after, "unchanged", eager)


def of_releases(
    planner: Planner, releases: Sequence[Release], request: Arguments, are_named: bool
) -> SidesCompared:
    """The scripts in repros/ are reports of bugs, so their runs are compared only when named."""
    scripts = scripts_of(planner, request) if are_named else {}
    sides = run_sides.sides_of_releases(planner, releases) if scripts else []
    reports = {path: compare_script(planner, script, sides) for path, script in scripts.items()}
    done = [path for path, report in reports.items() if not needs_cells(planner, report)]
    changes = [
        change_of_script(reports[path]) for path in done if any(reports[path].compared.records)
    ]

    rest = request.without(done)
    of_cells = SidesCompared() if rest.is_empty else diff_cells(planner, releases, rest)
    return replace(of_cells, runs=list(reports.values()), changes_of_scripts=changes)


def diff_cells(planner: Planner, releases: Sequence[Release], request: Arguments) -> SidesCompared:
    cells, records, is_whole = run_on_each(planner, releases, request)
    before, after = ([one for one in records if one.env == release.name] for release in releases)
    elements = functools.partial(compare_elements, planner.runner.jobs, cells)
    return SidesCompared(cell_diff.diff(before, after, elements), is_whole=is_whole)


def run_on_each(
    planner: Planner, releases: Sequence[Release], request: Arguments
) -> tuple[dict[str, Cell], list[Record], bool]:
    """Runs the same combinations on each release.

    It returns the cells by their ids, their records, and whether every argument was imported.
    """
    chosen = list(dict.fromkeys(releases))
    planner = replace(planner, releases=chosen, patch=None)
    plan = planner.plan_of(planner.axes(), request)
    combinations = {(cell.repro, cell.combination): cell for cell in plan.cells}.values()
    cells = [replace(cell, release=release) for release in chosen for cell in combinations]
    records = run_and_confirm(planner.runner, cells)
    if records:
        write_reports(planner.runner.store, plan.project)
    return {cell.id: cell for cell in cells}, records, not plan.not_imported


def stored_records(store: Store, arguments: Sequence[str]) -> list[Record]:
    records: list[Record] = []
    for subject, own in load_results(store):
        if not arguments or subject.name in arguments or subject.argument in arguments:
            records += own
    return records


def with_folders(
    planner: Planner, names: Sequence[str], folders: Sequence[str], arguments: Sequence[str]
) -> SidesCompared:
    """The other side, if there is one, is a release."""
    records = {}
    for name in set(names) - set(folders):
        axes = planner.axes()
        request = planner.request(axes, arguments)
        axes.check()
        records[name] = run_on_each(planner, releases_of(planner, [name]), request)[1]
    for folder in folders:
        store = Store(Path(folder), planner.runner.console.note)
        records[folder] = stored_records(store, arguments)
    return SidesCompared(cell_diff.diff(records[names[0]], records[names[1]]))
