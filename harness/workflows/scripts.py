"""Exporting failing cells: for issue.md, for `export` and for `pack`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..cells.cell import Cell
from ..core.verdict import CLEAN, FAILING
from ..core.words import count
from ..environments.releases import Release, newest_patches
from ..errors import InputError, NoAnswer, ReproMatrixError
from ..export import pack as packing
from ..export.exporter import SAVED_TENSORS, Export, Exporter, warning_about
from ..export.neutral_tensors import shareable_bundle
from ..export.stripped_bundle import Stripped
from ..export.stripped_script import own_script
from ..files import digest_of
from ..hosts.execution.runner import Runner
from ..hosts.execution.scheduling import work_through
from ..reports.write import write_reports
from ..results.expectations import declared
from ..results.record import Record, Subject
from .choosing import failing_cell, one_repro, representative_cell
from .planning import Plan, Planner


def clean_release(runner: Runner, cell: Cell, others: Sequence[Cell], declared_too: bool = False) -> Release | None:
    """The newest on which this combination passed here; else, if asked, one that repro.yaml implies does."""
    place = (*cell.combination, runner.machine["id"])
    stored = runner.store.records(Subject.of(cell.bundle))
    named = {other.env: other.release for other in others}
    passed = [r for r in stored if r.verdict in CLEAN and (*r.combination, r.machine["id"]) == place]
    found = [named.get(r.env) or Release.of(r.torch) for r in passed if r.env in named or r.env == r.torch]
    found = [r for r in found if r.name != cell.env and runner.pool.provider.exists(r, cell.requirements)]
    if found or not declared_too or cell.release.python or declared(cell.bundle.meta.expected, cell) not in FAILING:
        return found[-1] if found else None
    later = [
        replace(cell, release=Release.of(version))
        for version in newest_patches(runner.pool.provider.indexes.versions())
    ]
    later = [c for c in later if c.release.order > cell.release.order]
    later = [c for c in later if declared(cell.bundle.meta.expected, c) not in FAILING]
    return next((c.release for c in later[-1:] if runner.run([c])[0].verdict in CLEAN), None)


def keep_script(runner: Runner, subject: Subject, export: Export, key: str | None, minimised: bool = False) -> Path:
    """Returns where it was written."""
    runner.store.save_finding(subject, "script", export.finding(key, minimised))
    if export.saved:
        runner.store.own.write(runner.store.of(subject.name) / SAVED_TENSORS, export.saved.read_bytes())
    warn(runner, subject.name, export.warning)
    return runner.store.own.write(runner.store.of(subject.name) / "repro.py", export.script)


def warn(runner: Runner, repro: str, warning: str | None) -> None:
    if warning:
        runner.console.note(f"{repro}: {warning}")


def keep_own_script(runner: Runner, subject: Subject, cell: Cell, record: Record, key: str) -> None:
    found = own_script(runner, cell, record)
    runner.store.save_finding(subject, "script", {**found, "key": key})
    warn(runner, subject.name, found["warning"])


def export_failures(runner: Runner, project: Path, cells: Sequence[Cell], records: Sequence[Record]) -> None:
    """Give each failing repro's issue.md a verified script, unless it has one that still holds."""
    failing: dict[str, tuple[Cell, Record]] = {}
    for cell, record in sorted(
        zip(cells, records, strict=True), key=lambda pair: (pair[1].confirmed is not False, pair[1].release_order)
    ):
        here = record.machine["id"] == runner.machine["id"]
        if record.verdict in FAILING and here and not record.evidence.failing_trial:
            known = failing.get(cell.repro)
            failing[cell.repro] = known if known and known[1].env == record.env else (cell, record)
    pending = []
    for cell, record in failing.values():
        subject, clean = Subject.of(cell.bundle), clean_release(runner, cell, cells)
        key, old = digest_of(record.key, clean and clean.name), runner.store.script(subject)
        if not old or old.get("key") not in (key, None):  # One without a key was asked for by name.
            pending.append((subject, cell, record, clean, key))
    if pending:
        runner.console.say(f"Writing and verifying {count(len(pending), 'standalone script')} ...")

    def export(entry: tuple[Subject, Cell, Record, Release | None, str]) -> None:
        subject, cell, record, clean, key = entry
        try:
            if record.evidence.is_of_script:
                keep_own_script(runner, subject, cell, record, key)
            else:
                keep_script(runner, subject, Exporter(runner, project).export(cell, record, clean), key)
        except ReproMatrixError as error:
            runner.console.say(str(error))
            if isinstance(error, NoAnswer):
                status = runner.concealer(cell.bundle).text(str(error))
                runner.store.save_finding(subject, "script", {"script": None, "status": status, "key": key})

    work_through(pending, export, runner.pool.jobs)


def confirm_and_export(runner: Runner, project: Path, cells: Sequence[Cell], records: Sequence[Record]) -> list[Record]:
    """Each starts a new interpreter, so they run side by side."""
    confirmed: list[Record] = []
    steps: list[Callable[[], None]] = [
        lambda: confirmed.extend(runner.confirm(cells, records)),
        lambda: export_failures(runner, project, cells, records),
    ]
    work_through(steps, lambda step: step(), runner.pool.jobs)
    if any(record.confirmed is False for record in confirmed):  # Another cell may make the better script.
        export_failures(runner, project, cells, confirmed)
    return confirmed


def export(planner: Planner, argument: str, output: Path, pytest: bool) -> Export:
    plan = one_repro(planner, argument)
    runner, cells = planner.runner, plan.cells
    own = (Path(argument), cells[0].bundle.folder / "model.py")
    if output.is_dir() or output.resolve() in map(Path.resolve, own):
        raise InputError(f"{output} is the repro itself, or a folder. Choose another file with -o.")
    saved = f"{output.stem}_tensors.pt"
    for path in (output, output.with_name(saved)):
        runner.store.own.require_free(path)
    cell, record = failing_cell(runner, plan)
    exporter = Exporter(runner, plan.project, saved, pytest)
    made = exporter.export(cell, record, clean_release(runner, cell, cells, declared_too=True))
    runner.store.own.write(output, made.script)
    if made.saved:
        runner.store.own.write(output.with_name(saved), made.saved.read_bytes())
    warn(runner, cell.repro, made.warning)
    if not pytest:
        runner.store.save_finding(Subject.of(cell.bundle), "script", made.finding())
    write_reports(runner.store, plan.project)
    return made


def pack(planner: Planner, argument: str, output: Path | None) -> Path:
    plan = one_repro(planner, argument)
    runner, cells = planner.runner, plan.cells
    bundle, store = cells[0].bundle, runner.store
    output = output or Path(f"{bundle.name}.zip")
    if output.resolve() == Path(argument).resolve():
        raise InputError(f"{output} is the repro itself. Choose another file with -o.")
    store.own.require_free(output)
    bundle.require_files()
    confirm_and_export(runner, plan.project, cells, runner.run(cells))
    write_reports(store, plan.project)
    shared = bundle_to_share(runner, plan)
    needed = packing.bundle_entries(shared.cell.bundle, runner.console.say)
    optional = packing.result_entries(store, Subject.of(bundle))
    if shared.record:
        optional.update(packing.trace_entries(runner, shared.cell))
    store.own.write(output, packing.fit(bundle.name, needed, optional, runner.console.say))
    warn(runner, bundle.name, warning_about(shared.still_holds, "The zip"))
    return output


def bundle_to_share(runner: Runner, plan: Plan) -> Stripped:
    record: Record | None
    try:
        cell, record = representative_cell(runner, plan)
    except NoAnswer:  # Nothing was compared here, as when it needs a GPU.
        cell, record = replace(plan.cells[0], device="cpu"), None
    if record and record.evidence.is_of_script:
        record = runner.measure(cell)[0]
    try:
        return shareable_bundle(runner, cell, record)
    except NoAnswer as error:
        raise NoAnswer(f"{cell.repro} was not packed: {error}.") from error
