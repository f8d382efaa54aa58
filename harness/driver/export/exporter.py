"""Finding the shortest script that shows a failure, and proving that it does."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from ...core.devices import INTERPRETER, packages
from ...core.flags import WHAT_IS_COMPARED
from ...core.jobs import Manner, Outline, OutlineProgram, Spelled
from ..cells.cell import Cell
from ..environments.releases import Release
from ..errors import InputError, NoAnswer, ReproMatrixError
from ..reports.title import symptom
from ..results.findings import ScriptFinding
from ..results.record import Record
from ..running.measuring import Measurer
from ..running.publishing import public_record
from .calls import arguments_of
from .check import choose_check
from .draft import Draft, Precaution
from .neutral_tensors import REAL_VALUES, Respelled, respell
from .script import Form, render_script
from .search import most_that_work_in_time
from .statements import precautions_of
from .stripped_bundle import is_same_result, stripped_bundle
from .trying import ScriptTester, with_test_packages

SAVED_TENSORS = "repro_tensors.pt"


def warning_about(held: Sequence[str], what: str = "The script") -> str | None:
    if not held:
        return None
    return (
        f"{what} holds {' and '.join(held)}, which could not be left out. "
        "Post it only if that may be public."
    )


def with_names_of_script(reason: str, draft: Draft) -> str:
    for path, variable in arguments_of(draft.spelled.calls[-1]).by_path.items():
        reason = reason.replace(f" {path}", f" {variable}")
    return reason


@dataclass(frozen=True)
class Export:
    draft: Draft
    script: str
    # The tensor file, where the real values matter and are too many to write out.
    saved: Path | None
    clean: str | None  # The release on which it was seen to pass.
    problem: str | None  # Why it is not verified.
    output: str = ""
    # Of a cell of Triton's interpreter, the same program for a real GPU.
    for_gpu: str | None = None
    outline: Outline | None = None
    still_holds: tuple[str, ...] = ()  # What it needs of the user's.

    @property
    def warning(self) -> str | None:
        return warning_about(self.still_holds)

    @property
    def status(self) -> str:
        cell = self.draft.cell
        passes = f", and passes on {self.clean}" if self.clean else ""
        verified = f"Verified in a new process: the script fails on torch {cell.env}{passes}."
        sentences = [f"The script is not verified: {self.problem}." if self.problem else verified]
        if self.saved:
            sentences.append(
                f"The failure needs particular values, which it loads from {self.draft.saved_name}."
            )
        elif self.draft.has_new_inputs_each_time:
            sentences.append(
                "It failed with every seed that was tried, so it sets none, "
                "and its numbers will vary."
            )
        if requirements := (*cell.bundle.meta.requirements, *packages(cell.device)):
            sentences.append(f"It also needs {', '.join(requirements)}.")
        return " ".join(sentences)

    def finding(
        self, measurer: Measurer, key: str | None = None, minimised_from: Cell | None = None
    ) -> ScriptFinding:
        cell = self.draft.cell
        record = public_record(self.draft.record, measurer.jobs.concealer(cell.bundle))
        outline = self.outline or Outline([], None)
        output = measurer.jobs.concealer(cell.bundle).text(self.output)
        return ScriptFinding(
            script=self.script,
            status=self.status,
            verified=not self.problem,
            loads_file=bool(self.saved),
            failing=cell.env,
            clean=self.clean,
            key=key,
            minimised=minimised_from is not None,
            warning=self.warning,
            id=(minimised_from or cell).id,
            reason=with_names_of_script(record.reason, self.draft),
            symptom=symptom(record),
            operators=outline.operators,
            dtype=outline.dtype,
            output=output,
            for_gpu=self.for_gpu,
        )


@dataclass(frozen=True)
class Exporter:
    measurer: Measurer
    project: Path
    saved_name: str = SAVED_TENSORS
    form: Form = "script"
    is_seeded: bool = False  # Whether the bundle's tensors are stand-ins already.
    is_minimal: bool = False  # Whether it has only the settings that it needs.

    def export(self, cell: Cell, record: Record, clean: Release | None) -> Export:
        try:
            cell, record = self.where_it_shows(cell, record)
            stripped = stripped_bundle(self.measurer, cell, record)
            cell, record = self.with_needed_settings(stripped.cell, stripped.record or record)
            found = self.first_verified(cell, record, clean)
        except NoAnswer as error:
            raise NoAnswer(f"No script could be written for {cell.id}, because {error}.") from error
        return replace(
            found,
            outline=self.outline(cell),
            still_holds=(*stripped.still_holds, *found.still_holds),
        )

    def where_it_shows(self, cell: Cell, record: Record) -> tuple[Cell, Record]:
        """A fault that only the run in float64 could tell from rounding is written in float64."""
        if not record.evidence.is_of_float64:
            return cell, record
        wide = replace(cell, dtype="float64")
        record = self.measurer.experiment(wide)[0]
        if record.verdict != "diverges":
            raise NoAnswer(f"in float64 the verdict is {record.verdict}")
        return wide, record

    def with_needed_settings(self, cell: Cell, record: Record) -> tuple[Cell, Record]:
        """A setting can change how much rounding explains,
        so the cell is judged again without it.
        """
        failing = [(cell, record)]

        def fails_without(keys: list[str]) -> bool:
            fewer = cell.with_settings(
                {key: value for key, value in cell.settings.items() if key not in keys}
            )
            seen = self.measurer.experiment(fewer)[0]
            still_fails = is_same_result(seen, record)
            if still_fails:
                failing.append((fewer, seen))
            return still_fails

        droppable = (
            [] if self.is_minimal else [key for key in cell.settings if key not in WHAT_IS_COMPARED]
        )
        # If the search takes too long, the other settings stay.
        with contextlib.suppress(NoAnswer):
            most_that_work_in_time(droppable, fails_without)
        return failing[-1]

    def outline(self, cell: Cell) -> Outline | None:
        task = self.measurer.jobs.task(cell, OutlineProgram(self.measurer.jobs.program(cell)))
        try:
            return self.measurer.pool.perform(task).value("listing its operators")
        except ReproMatrixError:
            return None

    def drafts(
        self, cell: Cell, record: Record, refusals: list[str]
    ) -> Iterator[tuple[Draft, Respelled]]:
        """One for each way of writing the tensors with which the failure shows,
        the plainest first.
        """
        tried: list[Spelled] = []
        for manner, sums in itertools.product(get_args(Manner), (True, False)):
            if not sums and not (tried and tried[-1].sums):  # It has no backward pass.
                continue
            try:
                respelled = respell(self.measurer, cell, manner, choose_check(record), sums)
            except InputError as refusal:
                refusals.append(str(refusal))
                continue
            seen = (
                None
                if respelled.spelled in tried
                else respelled.verified_record(self.measurer, record)
            )
            tried.append(respelled.spelled)
            if seen:
                yield self.draft(cell, seen, respelled, manner)
            # The other manners would give the same values.
            if respelled.spelled.exact and not respelled.spelled.sums:
                return

    def draft(
        self, cell: Cell, record: Record, respelled: Respelled, manner: Manner
    ) -> tuple[Draft, Respelled]:
        """The check of the new tensors may need fewer calls, or a float64 run, and then they are
        written again.
        """
        check = choose_check(record)
        if check.needs_float64 != respelled.takes_dtype or (check.calls or 0) not in (
            0,
            len(respelled.spelled.calls),
        ):
            respelled = respell(self.measurer, cell, manner, check, respelled.spelled.sums)
        return Draft(
            cell, record, check, respelled.spelled, self.saved_name if respelled.saved else None
        ), respelled

    def first_verified(self, cell: Cell, record: Record, clean: Release | None) -> Export:
        """Returns the first script that is verified, or else the first that could be written."""
        refusals = ["the failure did not show with tensors that a script can make"]
        attempts = []
        for draft, respelled in self.drafts(cell, record, refusals):
            tester = ScriptTester(self.measurer.jobs, self.project, respelled.saved)
            for version in versions_of(draft, tester):
                attempts.append(self.verified(version, tester, clean))
                if not attempts[-1].problem:
                    return attempts[-1]
        if not attempts:
            raise NoAnswer(refusals[-1])
        return attempts[0]

    def verified(self, draft: Draft, tester: ScriptTester, clean: Release | None) -> Export:
        script = render_script(draft, self.project, self.form)
        runs_in = with_test_packages(draft.cell, self.form)
        if runs_in is not draft.cell:
            self.measurer.pool.provider.trust(runs_in.requirements)
        releases = [draft.cell.release, *filter(None, [clean])]
        failing, *passing = tester.stock_runs(replace(draft, cell=runs_in), script, releases)
        problem = None
        if not failing.shows_failure(draft):
            problem = f"in a new process on torch {draft.cell.env} it {failing.description}"
        elif not draft.omitted and not tester.passes_without_compiler(draft):
            problem = "it also fails when both sides run in eager"
        elif clean and not passing[0].passed:
            problem = f"it should pass on torch {clean.name}, but {passing[0].description} there"
        on_gpu = replace(draft, omitted=draft.omitted | {"one thread"})
        is_interpreted = draft.cell.device == INTERPRETER
        for_gpu = render_script(on_gpu, self.project, self.form, "gpu") if is_interpreted else None
        holds_real_values = draft.spelled.holds_real_values and not self.is_seeded
        still_holds = (REAL_VALUES,) if holds_real_values else ()
        return Export(
            draft,
            script,
            tester.saved,
            clean.name if clean else None,
            problem,
            output="" if problem else failing.output,
            for_gpu=for_gpu,
            still_holds=still_holds,
        )


def versions_of(draft: Draft, tester: ScriptTester) -> list[Draft]:
    """The shortest that quick runs show to work, and then the one that leaves nothing out."""

    def without(precautions: list[Precaution]) -> Draft:
        return replace(draft, omitted=frozenset(precautions))

    try:
        precautions = precautions_of(draft)
        unneeded = most_that_work_in_time(
            precautions, lambda dropped: tester.works(without(dropped))
        )
    except NoAnswer:  # The search took too long, and a longer script will do.
        unneeded = []
    return [without(unneeded), draft] if unneeded else [draft]
