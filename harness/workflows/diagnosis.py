"""`explain`, `minimize`, and `triage`, which does everything in turn."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..cells.cell import Cell
from ..core.flags import DEFAULT_CANDIDATE
from ..core.serial import to_json
from ..core.verdict import CLEAN, COMPARED, FAILING
from ..core.words import count
from ..diagnosis import explain as explaining
from ..diagnosis.experiments import Experiments, OutOfTime
from ..diagnosis.minimize import Minimiser
from ..diagnosis.reductions import Reduction
from ..environments.releases import Release
from ..errors import InputError, NoAnswer, ReproMatrixError
from ..export.exporter import Exporter, warning_about
from ..export.neutral_tensors import REAL_VALUES, shareable_bundle
from ..hosts.execution.runner import Runner
from ..reports.write import write_reports
from ..results.findings import Explanation, Minimisation
from ..results.record import Record, Subject
from . import releases
from .adding import copy_bundle
from .choosing import representative_cell, require_bundle
from .matrix import MatrixRun
from .planning import Plan
from .scripts import clean_release, export_failures, keep_script

FALLBACKS = 3  # Earlier reductions tried if the smallest is not confirmed.


@dataclass(frozen=True)
class Minimised:
    cell: Cell
    record: Record
    finding: Minimisation
    is_seeded: bool  # Whether its tensors come of stand-ins, and not of the user's.


def explain(runner: Runner, cell: Cell, record: Record) -> Explanation:
    require_bundle(cell, record)
    if (candidate := cell.settings.get("candidate", DEFAULT_CANDIDATE)) != DEFAULT_CANDIDATE:
        raise NoAnswer(f"{cell.id} is not explained: `explain` knows the stages of torch.compile, not of {candidate}.")
    record = runner.with_own_names(cell, record)
    explained = explaining.explain(Experiments(runner, cell, record), runner.console.say)
    # The evidence tells which strings in its sentences come from the data.
    found: Explanation = runner.concealer(cell.bundle).data([explained, to_json(record.evidence)])[0]
    runner.store.save_finding(Subject.of(cell.bundle), "explain", found)
    return found


def replace_bundle(cell: Cell, target: Path) -> None:
    """At any moment, the old or the new bundle is there whole."""
    fresh = target.with_name(f".{target.name}.new")
    old = target.with_name(f".{target.name}.old")
    for leftover in (fresh, old):
        shutil.rmtree(leftover, ignore_errors=True)
    copy_bundle(cell.bundle, fresh)
    try:
        with contextlib.suppress(FileNotFoundError):
            target.rename(old)
    finally:
        fresh.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def require_outside(target: Path, bundle: Path) -> None:
    if target.resolve().is_relative_to(bundle.resolve()):
        raise InputError(
            f"{target} lies inside the bundle, which is to stay untouched. Choose another folder with --to."
        )


def run_within_budget(minimiser: Minimiser) -> bool:
    """Whether it ran to its end."""
    try:
        minimiser.run()
    except OutOfTime:
        return False
    return True


def smallest_confirmed(minimiser: Minimiser, clean: Release | None) -> tuple[Reduction, Record] | None:
    """Of the last few reductions and the first, one that fails in a new process and passes on the clean release."""
    history = minimiser.history
    candidates = {repr(reduction): reduction for reduction in [*history[::-1][:FALLBACKS], *history[:1]]}
    for reduction in candidates.values():
        seen = minimiser.confirmation(reduction)
        if not minimiser.shows_failure(reduction, seen):
            continue
        cell = minimiser.make(reduction)
        if clean is None or minimiser.runner.measure(replace(cell, release=clean))[0].verdict in CLEAN:
            return reduction, seen
    return None


def summary_of(minimiser: Minimiser, reduction: Reduction, clean: Release | None, finished: bool) -> str:
    size, unit = minimiser.size(reduction)
    runs = count(minimiser.experiments.count, "run")
    summary = f"Minimised from {count(minimiser.original_size(), unit)} to {size} in {runs}"
    summary += ", and confirmed in a new process"
    summary += f" (it passes on {clean.name}, as the original does)." if clean else "."
    if reduction.source is not None:
        summary += f" The source was cut, because {minimiser.untraceable}."
    if not finished:
        summary += " The time budget ran out, so it may shrink further."
    return summary


def minimize(
    runner: Runner, cell: Cell, record: Record, target: Path, seconds: float, clean: Release | None
) -> Minimised:
    """`target` always holds the best so far. Where a clean release is known, the result must pass on it too."""
    require_outside(target, cell.bundle.folder)
    say = runner.console.say

    def improved(smaller: Cell, size: str) -> None:
        replace_bundle(smaller, target)
        say(f"Still fails with {size}.")

    try:
        shared = shareable_bundle(runner, cell, record)
    except NoAnswer as error:
        raise NoAnswer(f"{cell.id} was not minimised: {error}.") from error
    record = shared.record or record
    minimiser = Minimiser(Experiments(runner, shared.cell, record, seconds), improved)
    try:
        finished = run_within_budget(minimiser)
        confirmed = smallest_confirmed(minimiser, clean)
    except KeyboardInterrupt:
        if minimiser.history:
            say(f"The best so far is in {target}; it has not been confirmed in a new process.")
        raise
    if not minimiser.history:
        why = minimiser.untraceable if finished else "the time ran out; raise --budget"
        raise NoAnswer(f"{cell.id} could not be minimised: {why}.")
    if confirmed is None:
        shutil.rmtree(target, ignore_errors=True)
        raise NoAnswer(f"{cell.id} could not be minimised: no smaller bundle was confirmed.")
    reduction, seen = confirmed
    smaller = minimiser.make(reduction)
    replace_bundle(smaller, target)
    size, unit = minimiser.size(reduction)
    summary = summary_of(minimiser, reduction, clean, finished)
    if warning := warning_about(shared.still_holds, "The bundle that it was made from"):
        say(warning)
    finding: Minimisation = {
        "id": cell.id,
        "unit": unit,
        "before": minimiser.original_size(),
        "after": size,
        "finished": finished,
        "summary": runner.concealer(cell.bundle).text(summary),
        "code": smaller.bundle.code,
    }
    runner.store.save_finding(Subject.of(cell.bundle), "minimize", finding)
    return Minimised(smaller, seen, finding, REAL_VALUES not in shared.still_holds)


def triage(
    runner: Runner, plan: Plan, order: Sequence[Release], fast: bool, seconds: float
) -> tuple[MatrixRun, list[str]]:
    """Return all that was run, and a paragraph for each step. A step that fails does not stop the next."""
    cells = plan.cells
    say = runner.console.say
    subject = Subject.of(plan.cells[0].bundle)
    records = runner.run_and_confirm(cells)
    if not any(record.verdict in COMPARED for record in records):
        representative_cell(runner, plan)
    texts = []
    if order:
        say("Looking for release boundaries ...")
        found = releases.bisect(runner, plan, order, fast)
        texts += [boundary["sentence"] for boundary in found["boundaries"]] or [found["summary"] or ""]
        failing = [release for release in order if found["states"].get(release.name, "clean") != "clean"]
        if failing and not any(record.verdict in FAILING for record in records):
            more = [replace(cell, release=failing[-1]) for cell in releases.worth_searching(runner, plan)[:8]]
            cells = list({cell.id: cell for cell in (*cells, *more)}.values())
            plan = replace(plan, cells=cells)
            records = runner.run_and_confirm(cells)
    cell, record = representative_cell(runner, plan)
    try:
        texts.append(explaining.to_text(explain(runner, cell, record)))
    except NoAnswer as error:
        texts.append(str(error))
    if record.evidence.is_of_script:
        export_failures(runner, plan.project, [cell], [record])
    elif record.verdict in FAILING:
        clean = clean_release(runner, cell, cells)
        target = runner.store.own.place_for(runner.store.of(cell.repro) / "minimal")
        try:
            try:
                smaller = minimize(runner, cell, record, target, seconds, clean)
            finally:
                runner.store.own.claim(target)
            exporter = Exporter(runner, plan.project, is_seeded=smaller.is_seeded)
            export = exporter.export(smaller.cell, smaller.record, clean)
            script = keep_script(runner, subject, export, None, minimised=True)
            texts += [f"{smaller.finding['summary']} Bundle: {target}", f"Script: {script}. {export.status}"]
        except ReproMatrixError as error:
            texts.append(str(error))
            export_failures(runner, plan.project, [cell], [record])
    write_reports(runner.store, plan.project)
    return MatrixRun(plan, records, runner.store), [*texts, f"Report: {runner.store.issue_path(cell.repro)}"]
