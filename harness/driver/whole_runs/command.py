"""Comparing the whole runs of each script that `diff` is given, and saying what was found."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.private_text import conceal
from ...core.serial import Json, to_json
from ...core.whole_runs import RunsEvidence
from .. import errors
from ..planning.importing import GivenScript
from ..planning.planner import Planner
from ..privacy.concealing import Concealer
from ..reports.runs_page import render_runs_page
from ..reports.runs_table import as_text, side_figures, table_rows
from ..results.footprint import make_folder
from ..sources.arguments import Arguments
from ..sources.kernels import is_kernel_file
from .comparing import ComparedRuns, RunsComparison
from .operator_script import OperatorScript
from .runs import ScriptRuns
from .sides import RunSide

PAGE = "runs.html"
OPERATOR_SCRIPT = "changed_operator.py"
EXIT_STATUS = {"changed": errors.FINDING, "inconclusive": errors.INCOMPLETE}


@dataclass(frozen=True)
class RunsReport:
    compared: ComparedRuns
    summary: Json  # Nothing in it is private.

    @property
    def status(self) -> int:
        return EXIT_STATUS.get(self.compared.judgement.finding, 0)

    def to_text(self) -> str:
        """The terminal is the user's, so it has their own names."""
        judgement = self.compared.judgement
        lines = [judgement.reason, *as_text(table_rows(self.compared.evidence))]
        if script := self.summary["script"]:
            lines.append(f"A short script that shows it, verified on both sides: {script}")
        lines.append(f"Page: {self.summary['page']}")
        return "\n  ".join([f"{self.summary['repro']}: {judgement.finding}", *lines])


def scripts_of(planner: Planner, request: Arguments) -> dict[Path, GivenScript]:
    """A kernel file has no run of its own."""
    given = {path: planner.source(path, argument) for path, argument in request.scripts.items()}
    return {
        path: script
        for path, script in given.items()
        if not planner.reference and not is_kernel_file(script.spec.text, script.argument)
    }


def script_for_operator(
    runs: ScriptRuns, sides: Sequence[RunSide], compared: ComparedRuns
) -> str | None:
    """A script cannot show two devices or two flag sets, so it is made only for releases."""
    judgement = compared.judgement
    call = judgement.origin.call
    if judgement.finding != "changed" or sides[0].release == sides[1].release:
        return None
    if call is None or judgement.phase not in ("forward", "backward", "optimizer"):
        return None
    return OperatorScript(runs, sides, call, judgement.phase).find()


def public_text(concealer: Concealer, evidence: RunsEvidence, text: str) -> str:
    """The evidence says which strings have come from the data."""
    keys = filter(concealer.source.is_private, evidence.in_step.keys if evidence.in_step else ())
    compiled = [to_json(one) for _, one in evidence.compiled]
    return str(concealer.data({"reason": conceal(text, keys), "evidence": compiled})["reason"])


def compare_script(planner: Planner, script: GivenScript, sides: Sequence[RunSide]) -> RunsReport:
    runner = planner.runner
    store = runner.store
    for release in dict.fromkeys(side.release for side in sides):
        runner.pool.provider.approve(release, script.requirements, script.argument)
    store.open()
    runs = ScriptRuns(runner.measurer, script.unrecorded())
    comparison = RunsComparison(runs, sides, runner.console.say)
    compared = comparison.compare()
    text = script_for_operator(runs, comparison.sides, compared)

    concealer = runner.jobs.concealer(runs.bundle)
    public = functools.partial(public_text, concealer, compared.evidence)
    folder = store.of(script.name)
    make_folder(store.folder, folder)
    store.own.remove(folder / OPERATOR_SCRIPT)
    # Concealing would change it, and then it would not be the script that was verified.
    is_public = text is not None and concealer.code(text) == text
    written = store.own.write(folder / OPERATOR_SCRIPT, text) if text and is_public else None

    judgement = compared.judgement
    origin = judgement.origin
    free = compared.evidence.before, compared.evidence.after
    figures = zip(free, side_figures(compared.evidence), strict=True)
    summary: Json = {
        "repro": script.name,
        "finding": judgement.finding,
        "step": judgement.step,
        "phase": judgement.phase,
        "module": origin.module and public(origin.module),
        "operator": origin.operator,
        "line": origin.line and public(origin.line),
        "reason": public(judgement.reason),
        "sides": [{"name": run.name, "losses": run.losses, **own} for run, own in figures],
        "script": written and str(written),
    }
    page = render_runs_page(summary, compared.evidence, public, planner.matrix.folder)
    return RunsReport(compared, {**summary, "page": str(store.own.write(folder / PAGE, page))})
