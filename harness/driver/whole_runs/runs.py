"""Running one script in each of the parts that the comparison has for it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ...core import run_words, words
from ...core.evidence import Ending, Evidence, Skipped
from ...core.jobs import WatchScript
from ...core.judge import judge
from ...core.serial import from_json
from ...core.whole_runs import (
    EVENTS_FILE,
    FOLLOWER_ENDED,
    IN_STEP_FILE,
    LEADER_ENDED,
    OPERATORS_FILE,
    PROBLEM_FILE,
    FreeRun,
    InStep,
    RunEvent,
    RunPart,
)
from ..config.bundle import Bundle
from ..files import read_json
from ..results.record import Record
from ..running.as_written import gather, one_execution, tallies_of, why_not_for_scripts
from ..running.measuring import Measurer
from ..running.obstacles import device_obstacle
from ..running.scratch import remove_folder
from ..running.task import Outcome, Task
from ..running.with_script import measure_with_script
from .sides import RunSide

FREE = RunPart("free")


def whole_lines(path: Path) -> list[str]:
    """A process that was killed may have left a part of its last line."""
    with contextlib.suppress(FileNotFoundError):
        return path.read_text(encoding="utf-8").split("\n")[:-1]
    return []


def problem_in(outcome: Outcome[None], evidence: Evidence, ending: Ending) -> str | None:
    """Returns what has ended a run, if that is neither the script nor the time."""
    with contextlib.suppress(FileNotFoundError):
        return (outcome.folder / PROBLEM_FILE).read_text(encoding="utf-8")
    if ending.failure and ending.failure.is_of_our_hooks:
        return f"observing it failed with {words.exception(ending.failure)}"
    if outcome.exit.killed_for == "memory":
        return "it ran out of memory"
    has_not_started = outcome.reply is not None or isinstance(evidence.result, Skipped)
    if outcome.exit.trouble or has_not_started or evidence.conditions.toolchain_broken:
        return judge(evidence).reason
    return None


def free_run(side: RunSide, task: Task[None], outcome: Outcome[None]) -> FreeRun:
    assert isinstance(task.job, WatchScript)
    tallies = tallies_of(outcome)
    evidence, script = gather(outcome, tallies, task.job)
    lines = whole_lines(outcome.folder / EVENTS_FILE)
    problem = problem_in(outcome, evidence, script.ending)
    if script.write_refused:
        problem = "it writes where its private view of the files cannot follow. See --allow-write"
    events = [from_json(RunEvent, json.loads(line)) for line in lines]
    reaches_compiler = bool(script.calls or script.compiled)
    return FreeRun(
        side.name,
        events,
        script.ending,
        problem=problem,
        ran_out_of_time=outcome.exit.killed_for == "time",
        compiles=task.job.compiles and reaches_compiler,
        compilation=tallies["main"].compilation if "main" in tallies else None,
        peak_memory=outcome.peak_memory,
        device_changed=script.device_changed,
    )


def why_out_of_step(runs: Sequence[FreeRun]) -> str | None:
    for run in runs:
        if run.ran_out_of_time:
            return "the time ran out. Raise --timeout, or shorten the run with --args"
        if run.problem or run.has_failed:
            return run.problem or f"{run_words.fails(run)}, while it is observed"
    return None


@dataclass(frozen=True)
class ScriptRuns:
    measurer: Measurer
    bundle: Bundle  # It is nothing but the script.

    def overlapping(self, may_overlap: bool) -> "ScriptRuns":
        assert self.bundle.script
        script = replace(self.bundle.script, may_overlap=may_overlap)
        return replace(self, bundle=replace(self.bundle, script=script))

    def obstacle(self, side: RunSide) -> str | None:
        if why := why_not_for_scripts(side.flag_set):
            return why
        ruled_out = device_obstacle(side.device, side.release, self.measurer.pool.machine)
        return judge(ruled_out).reason if ruled_out else None

    @contextlib.contextmanager
    def task(
        self, side: RunSide, part: RunPart, prelude: Sequence[str] = (), judges: bool = False
    ) -> Iterator[Task[None]]:
        assert self.bundle.script
        with one_execution(self.measurer.pool, self.bundle.script) as spec:
            job = WatchScript(
                spec,
                side.device,
                side.flag_set,
                compiles=side.compiles and part.role == "free",
                judges=judges,
                part=part,
                prelude=list(prelude),
            )
            task = self.measurer.jobs.task(side.cell(self.bundle), job)
            yield replace(
                task,
                compiles=task.compiles and job.compiles and self.may_compile,
                doing=f"{self.bundle.name} with {side.name}",
                is_experiment=part != FREE or bool(prelude),
            )

    @property
    def may_compile(self) -> bool:
        """A parent that has compiled ahead saves time only then. Any parent gives the same run."""
        return "compile" in self.bundle.code

    @contextlib.contextmanager
    def performed(self, task: Task[None]) -> Iterator[Outcome[None]]:
        outcome = self.measurer.pool.perform(task)
        try:
            yield outcome
        finally:
            remove_folder(outcome.folder)

    def run(self, side: RunSide, part: RunPart = FREE, prelude: Sequence[str] = ()) -> FreeRun:
        if problem := self.obstacle(side):
            return FreeRun(side.name, [], Ending(None), problem)
        with self.task(side, part, prelude) as task, self.performed(task) as outcome:
            return free_run(side, task, outcome)

    def output(self, side: RunSide) -> tuple[Ending, str]:
        """Returns how the script ends, and what it prints."""
        with self.task(side, FREE) as task, self.performed(task) as outcome:
            return free_run(side, task, outcome).ending, outcome.exit.log

    def operators(self, side: RunSide, part: RunPart) -> list[str]:
        with (
            self.task(side, replace(part, role="listing")) as task,
            self.performed(task) as outcome,
        ):
            return whole_lines(outcome.folder / OPERATORS_FILE)

    def judged(self, side: RunSide) -> Record:
        """Judges the side's compiled calls against its own eager. The record is not stored."""
        return measure_with_script(self.measurer, side.cell(self.bundle), lambda cell: None)[0]

    def in_step(self, first: RunSide, second: RunSide, part: RunPart) -> tuple[InStep, FreeRun]:
        """Also returns the leader's run."""
        pool = self.measurer.pool
        exchange = pool.scratch.new_folder("exchange")
        part = replace(part, exchange=str(exchange))
        both = self.overlapping(True)
        found = InStep()

        def perform(side: RunSide, task: Task[None], marker: str) -> FreeRun:
            nonlocal found
            try:
                with self.performed(replace(task, writes=(exchange,))) as outcome:
                    found = read_json(outcome.folder / IN_STEP_FILE, InStep) or found
                    return free_run(side, task, outcome)
            finally:
                (exchange / marker).touch()

        with (
            both.task(first, replace(part, role="leader")) as leader,
            both.task(second, replace(part, role="follower")) as follower,
            pool.side_by_side([replace(leader, doing=None), follower]) as tasks,
            ThreadPoolExecutor(2) as threads,
        ):
            runs = list(
                threads.map(perform, (first, second), tasks, (LEADER_ENDED, FOLLOWER_ENDED))
            )
        remove_folder(exchange)
        if problem := why_out_of_step(runs):
            found = replace(found, is_complete=False, problem=problem)
        return found, runs[0]
