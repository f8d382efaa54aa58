"""Where no bundle shows a failure, the script is its own repro, without the strings that the
failure does not need.
"""

import functools
import os
from dataclasses import replace
from pathlib import Path

from ...core.failure_key import FailureKey
from ...core.judge import judge
from ...core.script_words import ended
from ..cells.cell import Cell
from ..config.bundle import Script
from ..config.flags import spell
from ..privacy.concealing import public_arguments
from ..privacy.stripping import Omissions, neutral_texts, strip
from ..privacy.survey import survey
from ..results import findings
from ..results.record import Record
from ..running.as_written import AsWritten
from ..running.measuring import Measurer
from ..running.script_runs import EAGER, UNWATCHED
from .exporter import warning_about
from .search import most_that_keep_failure
from .stripped_bundle import listed_strings, must_never_be_written


class ScriptStripper:
    def __init__(self, measurer: Measurer, cell: Cell, script: Script, record: Record) -> None:
        self.measurer = measurer
        self.cell = cell
        self.script = script
        self.record = record
        self.code = survey({"script": script.spec.text}, is_bundle=False)
        self.neutral = neutral_texts(list(self.code.texts))

    def text(self, replaced: list[str]) -> str:
        texts = {text: self.neutral[text] for text in replaced}
        return strip(self.script.spec.text, "script", self.code, Omissions(texts))

    def runs(self, replaced: list[str], isolate: bool = False) -> AsWritten:
        script = replace(self.script, spec=replace(self.script.spec, text=self.text(replaced)))
        return self.measurer.jobs.as_written(
            replace(self.cell, bundle=replace(self.cell.bundle, script=script)), isolate
        )

    def without_compiler(self, replaced: list[str]) -> object:
        run = self.runs(replaced).run(EAGER).script
        return run.ending.status, run.ending.lines, run.calls

    def still_fails(self, replaced: list[str]) -> bool:
        watched = self.runs(replaced).measure(lambda: False, repeats=True)
        found = judge(replace(watched.evidence, script=watched.script))
        return FailureKey.of(found.verdict, watched.evidence) == self.record.failure_key

    def unneeded_texts(self) -> list[str]:
        original = functools.cache(lambda: self.without_compiler([]))
        return most_that_keep_failure(
            self.code.texts,
            lambda replaced: self.without_compiler(replaced) == original(),
            self.still_fails,
        )

    def names_a_place(self, text: str) -> bool:
        """A file of the user's is not in the report, so its name is of no use there."""
        is_file = os.path.exists(os.path.join(Path(self.script.spec.path).parent, text[:4000]))
        return (
            is_file or must_never_be_written(text, self.measurer.jobs.options.variables) is not None
        )


def own_script(measurer: Measurer, cell: Cell, record: Record) -> findings.ScriptFinding:
    """It is run on stock torch, with nothing judged."""
    assert cell.bundle.script
    stripper = ScriptStripper(measurer, cell, cell.bundle.script, record)
    replaced = stripper.unneeded_texts()
    runs = stripper.runs(replaced, isolate=True)
    ending = runs.run(UNWATCHED).script.ending
    shows = bool(ending.status) and not ending.is_like(runs.run(EAGER).script.ending)

    needed = [text for text in stripper.code.texts if text not in replaced]
    places = list(filter(stripper.names_a_place, needed))
    kept = [text for text in needed if text not in places]
    arguments = public_arguments(cell.bundle)
    sentences = [
        f"This is the script as it was given{f', run with {arguments}' if arguments else ''}."
    ]
    if replaced:
        sentences.append("The strings that the failure does not need have been replaced.")
    if places:
        sentences.append(
            "The names of the files that it reads have been replaced, "
            "so it does not run until you supply them."
        )
    if cell.flag_set:
        sentences.append(f"It was run under the flags {spell(cell.flag_set)}.")
    if shows:
        how = ended(replace(ending, failure=ending.failure and replace(ending.failure, message="")))
        sentences.append(
            f"In a new process on torch {cell.env} it {how}. "
            "It does not end that way without torch.compile."
        )
    else:
        sentences.append(
            "The script does not detect the failure by itself. The repromatrix command below does."
        )
    warning = warning_about([listed_strings(kept)] if kept else [])
    return findings.ScriptFinding(
        script=stripper.text([*replaced, *places]),
        status=" ".join(sentences),
        verified=shows and not places,
        loads_file=False,
        failing=cell.env,
        clean=None,
        warning=warning,
    )
