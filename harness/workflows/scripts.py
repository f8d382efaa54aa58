"""Exporting failing cells: for issue.md, for `export` and for `pack`."""

import contextlib
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..cells.cell import Cell
from ..config.flags import spell
from ..core.files import write_atomically
from ..core.script_words import ended
from ..core.verdict import CLEAN, FAILING
from ..core.words import count
from ..environments.releases import Release, newest_patches
from ..errors import InputError, NoAnswer, ReproMatrixError
from ..export import pack as packing
from ..export.exporter import Export, Exporter
from ..files import digest_of
from ..hosts.execution.runner import Runner
from ..hosts.execution.scheduling import work_through
from ..reports.write import write_reports
from ..results.expectations import declared
from ..results.findings import Script
from ..results.record import Record, Subject
from .choosing import failing_cell, one_repro, representative_cell
from .planning import Planner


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


def keep_script(runner: Runner, subject: Subject, export: Export, key: str | None, minimised: bool = False) -> None:
    runner.store.save_finding(subject, "script", export.finding(key, minimised))
    write_atomically(runner.store.of(subject.name) / "repro.py", export.script)
    if export.saved:
        shutil.copyfile(export.saved, runner.store.of(subject.name) / "repro_tensors.pt")


def own_script(runner: Runner, cell: Cell) -> Script:
    """Where no bundle shows the failure, the script is its own repro. It is run on stock torch, with nothing judged."""
    assert cell.bundle.script
    spec, runs = cell.bundle.script.spec, runner.as_written(cell, isolate=True)
    ending = runs.run(judges=False).script.ending
    shows = bool(ending.status) and not ending.is_like(runs.run(compiles=False, judges=False).script.ending)
    status = f"This is the script as it was given{f', run with {shlex.join(spec.args)}' * bool(spec.args)}."
    if cell.flag_set:
        status += f" It was run under the flags {spell(cell.flag_set)}."
    if shows:
        status += f" In a new process on torch {cell.env} it {ended(ending)}, and not with the compiler off."
    else:
        status += " It does not check this itself; the command below shows it."
    return Script(script=spec.text, status=status, verified=shows, loads_file=False, failing=cell.env, clean=None)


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
        if record.evidence.is_of_script:
            runner.store.save_finding(subject, "script", {**own_script(runner, cell), "key": key})
            return
        try:
            keep_script(runner, subject, Exporter(runner, project).export(cell, record, clean), key)
        except ReproMatrixError as error:
            runner.console.say(str(error))
            if isinstance(error, NoAnswer):
                runner.store.save_finding(subject, "script", {"script": None, "status": str(error), "key": key})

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
    cell, record = failing_cell(runner, plan)
    saved = f"{output.stem}_tensors.pt"
    exporter = Exporter(runner, plan.project, saved, pytest)
    made = exporter.export(cell, record, clean_release(runner, cell, cells, declared_too=True))
    write_atomically(output, made.script)
    if made.saved:
        shutil.copyfile(made.saved, output.with_name(saved))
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
    bundle.require_files()
    needed = packing.bundle_entries(bundle, runner.console.say)
    confirm_and_export(runner, plan.project, cells, runner.run(cells))
    write_reports(store, plan.project)
    subject, folder = Subject.of(bundle), store.of(bundle.name)
    stored = store.records(subject)
    script = store.script(subject)
    optional = {"repro.py": text.encode()} if (text := script.get("script")) else {}
    files = [folder / "issue.md", *folder.glob("*.json")]
    files += [folder / "repro_tensors.pt"] if script.get("loads_file") else []
    for record in stored:
        files += [store.path(record.id, record.machine["id"]), store.code_path(record), store.versions_path(record)]
    for path in filter(Path.is_file, files):
        name = path.name if path.suffix == ".pt" else f"results/{path.relative_to(store.folder).as_posix()}"
        optional[name] = path.read_bytes()
    with contextlib.suppress(NoAnswer):
        optional.update(packing.trace_entries(runner, representative_cell(runner, plan)[0]))
    write_atomically(output, packing.fit(bundle.name, needed, optional, runner.console.say))
    return output
