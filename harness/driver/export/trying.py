"""Running a script to see whether it fails as its cell does, and only because of the compiler."""

import re
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from ...core import flags, words
from ...core.evidence import Death
from ...core.jobs import Job, RunScript, TryScript
from ..cells.cell import Cell
from ..environments import machine
from ..environments.releases import Release
from ..running.cell_jobs import CellJobs
from ..running.parent import tail
from ..running.scheduling import work_through
from .draft import Draft
from .script import Form, render_script

WHOLE_LOG = 8 << 20
SEEDS = 48  # A script goes without a seed only if it fails with each of this many.
SEEDS_OF_A_DEATH = 8  # Each takes a process.
TRACEBACK = "Traceback (most recent call last):\n"
COMPILERS_FRAME = re.compile(r"/torch/_(dynamo|functorch|inductor)/(?!test_case)")
OUTPUT_LINES = 12
OUTPUT_WIDTH = 300
# What torch adds to every error of the compiler's, and the summary of unittest.
BOILERPLATE = re.compile(r"(?ms)^(Set TORCH|You can suppress|To execute this test|-{20}).*")


@dataclass(frozen=True)
class ScriptEnding:
    exit: Death
    log: str

    @property
    def passed(self) -> bool:
        return self.exit.status == 0 and not self.exit.killed_for

    @property
    def exception(self) -> str:
        """The text of the last one, without its frames.

        Nothing that the program printed is in it.
        """
        _, found, traceback = self.log.rpartition(TRACEBACK)
        text = re.sub(r"\A(  .*\n)+", "", traceback) if found else ""
        return BOILERPLATE.sub("", text).strip()

    @property
    def output(self) -> str:
        if (self.exit.status or 0) < 0:
            return signal.strsignal(-(self.exit.status or 0)) or ""
        lines = self.exception.splitlines()
        shown = [line[:OUTPUT_WIDTH] for line in lines[:OUTPUT_LINES]]
        return "\n".join([*shown, "..."] if len(lines) > OUTPUT_LINES else shown)

    @property
    def description(self) -> str:
        if self.exit.trouble:
            return f"could not be run ({self.exit.trouble})"
        if self.exit.killed_for:
            return f"ran out of {self.exit.killed_for}"
        if self.passed:
            return "passed"
        return (
            f"raised {self.exception.partition(':')[0]}"
            if self.exception
            else words.exit_of(self.exit.status)
        )

    def shows_failure(self, draft: Draft) -> bool:
        if death := draft.record.evidence.death:
            return self.exit.status == death.status and not self.exit.killed_for
        if self.exit.status != 1:
            return False
        if draft.check.kind == "exception":
            return draft.check.exception in self.log
        is_from_compiler = COMPILERS_FRAME.search(self.log.rpartition(TRACEBACK)[2])
        return self.exception.startswith("AssertionError") and not is_from_compiler


@dataclass(frozen=True)
class ScriptTester:
    jobs: CellJobs
    project: Path
    saved: Path | None  # The tensor file that goes with the script.

    def write(self, draft: Draft, script: str) -> str:
        """Alone in a folder."""
        folder = self.jobs.pool.scratch.new_folder("script")
        (folder / "repro.py").write_text(script, encoding="utf-8")
        if self.saved and draft.saved_name:
            shutil.copyfile(self.saved, folder / draft.saved_name)
        return str(folder / "repro.py")

    def perform(
        self, cell: Cell, job: Job[None], compiles: bool = False, isolate: bool = False
    ) -> ScriptEnding:
        outcome = self.jobs.pool.perform(
            replace(self.jobs.task(cell, job, isolate), compiles=compiles)
        )
        return ScriptEnding(outcome.exit, tail(outcome.folder / "log", WHOLE_LOG))

    def quick_run(self, draft: Draft, seeds: int = 1, first_seed: int = 0) -> ScriptEnding:
        path = self.write(draft, render_script(draft, self.project, interpreter="ready"))
        job = TryScript(path, draft.cell.device, max(2, machine.cores()), first_seed, seeds)
        return self.perform(
            draft.cell, job, compiles=draft.compiles and flags.uses_inductor(draft.cell.settings)
        )

    def passes_without_compiler(self, draft: Draft) -> bool:
        seeds = SEEDS if draft.has_new_inputs_each_time else 1
        return self.quick_run(replace(draft, compiles=False), seeds).passed

    def fails_with_compiler(self, draft: Draft) -> bool:
        if not draft.has_new_inputs_each_time:
            return self.quick_run(draft).shows_failure(draft)
        if draft.check.kind != "death":
            return self.quick_run(draft, SEEDS).shows_failure(draft)
        return all(
            self.quick_run(draft, first_seed=seed).shows_failure(draft)
            for seed in range(SEEDS_OF_A_DEATH)
        )

    def works(self, draft: Draft) -> bool:
        return self.passes_without_compiler(draft) and self.fails_with_compiler(draft)

    def stock_runs(self, draft: Draft, script: str, releases: list[Release]) -> list[ScriptEnding]:
        """Runs the script by plain `python`, with an empty cache."""

        def run(release: Release) -> ScriptEnding:
            return self.perform(
                replace(draft.cell, release=release),
                RunScript(self.write(draft, script)),
                isolate=True,
            )

        return work_through(releases, run, len(releases))


def with_test_packages(cell: Cell, form: Form) -> Cell:
    """PyTorch's TestCase imports expecttest, which torch does not install."""
    if form != "upstream" or cell.release.python:
        return cell
    meta = cell.bundle.meta.model_copy(update={"requirements": [*cell.requirements, "expecttest"]})
    return replace(
        cell, bundle=replace(cell.bundle, meta=meta, script=None), scripts_requirements=()
    )
