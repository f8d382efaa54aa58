"""Which runs of a script are made, and in which order, until the judge has what it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ...core import curves, flags, policy
from ...core.devices import is_accelerator, torch_device
from ...core.judge.whole_runs import (
    RunsJudgement,
    draws_other_numbers,
    failing_sides,
    judge_runs,
    without_steps,
)
from ...core.python_names import PythonNames
from ...core.whole_runs import FreeRun, Remedy, RunPart, RunsEvidence
from ..results.record import Record
from ..running.scheduling import work_through
from .runs import ScriptRuns
from .sides import RunSide
from .workaround import find_workaround

T = TypeVar("T")
R = TypeVar("R")
LEAST_REPLAY_SECONDS = 10.0
REPLAY_TIME_FACTOR = 2.0  # Times what the steps of the free run have taken.


@dataclass(frozen=True)
class ComparedRuns:
    evidence: RunsEvidence
    judgement: RunsJudgement
    records: Sequence[Record | None] = (None, None)  # Of each side's compiled calls.


class RunsComparison:
    def __init__(
        self, runs: ScriptRuns, sides: Sequence[RunSide], say: Callable[[str], None]
    ) -> None:
        self.runs = runs
        self.sides = sides
        self.say = say
        self.pool = runs.measurer.pool
        self.part = RunPart("free")
        self.eager_runs: list[FreeRun] = []  # Of the first side, for the band.

    def on_each(self, items: Sequence[T], work: Callable[[T], R]) -> list[R]:
        return work_through(items, work, self.pool.jobs)

    def compare(self) -> ComparedRuns:
        self.say(
            f"Running {self.runs.bundle.name} with {' and '.join(s.name for s in self.sides)} ..."
        )
        first, second = self.on_their_devices(self.free_runs())
        evidence = RunsEvidence(first, second)
        if without_steps(evidence):
            return ComparedRuns(evidence, judge_runs(evidence))
        self.part = RunPart("free", has_optimizer=any(run.has_optimizer for run in self.free))

        evidence = self.with_runs_in_step(evidence)
        records = self.judge_compiled_calls()
        before, after = (record.evidence if record else None for record in records)
        evidence = replace(evidence, compiled_before=before, compiled_after=after)
        if not evidence.are_equal and evidence.repeats is not False:
            evidence = self.with_remedies(replace(evidence, band=self.band()))
        return ComparedRuns(evidence, judge_runs(evidence), records)

    def free_runs(self) -> list[FreeRun]:
        """The two go side by side, unless they could meet at a port or in a file."""
        may_meet = PythonNames(self.runs.bundle.code).uses("torch.distributed")
        may_overlap = not (may_meet or self.pool.settings.allow_write)
        self.free = self.on_each(self.sides, self.runs.overlapping(may_overlap).run)
        if may_overlap and any(run.has_failed for run in self.free):
            again = [
                self.runs.run(side) if run.has_failed else run
                for side, run in zip(self.sides, self.free, strict=True)
            ]
            may_overlap = [run.has_failed for run in again] == [run.has_failed for run in self.free]
            self.free = again

        # The scheduler allows a task six times its bundle's size.
        size = max(run.peak_memory for run in self.free) // 2
        self.runs = replace(self.runs, bundle=replace(self.runs.bundle, size=size))
        self.runs = self.runs.overlapping(may_overlap)
        if not self.free[0].compiles:
            self.eager_runs = self.free[:1]
        return self.free

    def on_their_devices(self, free: list[FreeRun]) -> list[FreeRun]:
        """A script chooses its own device, so it may leave a side's GPU unused."""
        are_idle = [
            is_accelerator(side.device) and run.leaves_out(torch_device(side.device))
            for side, run in zip(self.sides, free, strict=True)
        ]
        if all(are_idle) and self.sides[0].device == self.sides[1].device:
            self.sides = [replace(side, device="cpu") for side in self.sides]
            return self.free_runs()
        return [
            replace(run, problem=f"the script does not use {side.device}") if is_idle else run
            for side, run, is_idle in zip(self.sides, free, are_idle, strict=True)
        ]

    def with_runs_in_step(self, evidence: RunsEvidence) -> RunsEvidence:
        first, second = self.sides
        if first.in_eager == second.in_eager and first != second:
            if evidence.are_equal:
                return evidence
            has_repeated = self.runs.run(first, self.part).digests == evidence.before.digests
            return replace(evidence, repeats=has_repeated or self.repeats(None))
        self.say("Running the two in step ...")
        in_step, leader = self.runs.in_step(first, second, self.part)
        self.eager_runs = self.eager_runs or [leader]
        last_step = max((one.step for one in in_step.differences), default=None)
        repeats = None if last_step is None else self.repeats(last_step)
        return replace(evidence, in_step=in_step, repeats=repeats)

    def repeats(self, last_step: int | None) -> bool:
        """A GPU's sums differ from run to run, so only a difference beyond rounding counts."""
        first = self.sides[0]
        control, _ = self.runs.in_step(first, first, replace(self.part, last_step=last_step))
        has_got_there = control.is_complete or (
            last_step is not None and control.steps >= last_step
        )
        agrees = all(one.kind == "undecided" for one in control.differences)
        return agrees and has_got_there and control.compared > 0

    def judge_compiled_calls(self) -> list[Record | None]:
        if any(run.compiles for run in self.free):
            self.say("Judging the compiled calls ...")
        pairs = list(zip(self.sides, self.free, strict=True))
        return self.on_each(
            pairs, lambda pair: self.runs.judged(pair[0]) if pair[1].compiles else None
        )

    def band(self) -> list[float]:
        self.say("Measuring how far rounding moves the run ...")
        stepping = sum(event.seconds for event in self.free[0].events[1:])
        seconds = max(LEAST_REPLAY_SECONDS, REPLAY_TIME_FACTOR * stepping)
        parts = [
            replace(self.part, role="replay", seed=seed, seconds=seconds)
            for seed in range(policy.WHOLE_REPLAYS)
        ]
        replays = self.on_each(parts, lambda part: self.runs.run(self.sides[0], part))
        return curves.band_of([run.curve for run in (*self.eager_runs, *replays)])

    def remedy(self, setting: str) -> Remedy:
        lines = flags.compiler_statements({setting: True})
        self.say(f"Trying {lines[0]} ...")

        def again(pair: tuple[RunSide, FreeRun]) -> FreeRun:
            return self.runs.run(pair[0], prelude=lines) if pair[1].compiles else pair[1]

        return Remedy(lines, *self.on_each(list(zip(self.sides, self.free, strict=True)), again))

    def with_remedies(self, evidence: RunsEvidence) -> RunsEvidence:
        """Tries what may explain the difference that compiling makes."""
        if failing := failing_sides(evidence):
            return self.with_workaround(evidence) if len(failing) == 1 else evidence
        if draws_other_numbers(evidence):
            return replace(evidence, with_eagers_generator=self.remedy("fallback_random"))
        if len(evidence.compiled) == 1:
            eager = evidence.compiled[0][1].eager
            if eager and any("float16" in dtype for dtype in eager.dtypes):
                return replace(evidence, with_eagers_casts=self.remedy("emulate_precision_casts"))
        return evidence

    def with_workaround(self, evidence: RunsEvidence) -> RunsEvidence:
        ((run, compiled),) = failing_sides(evidence)
        call = compiled.script.failing_call if compiled.script else None
        if run is evidence.before and self.sides[1].compiles:
            return evidence  # The second side has mended it.
        self.say("Looking for one operator that can be left to eager ...")
        side = self.sides[0 if run is evidence.before else 1]
        part = replace(self.part, last_step=run.step_of_compiled_call(call) if call else None)
        return replace(evidence, workaround=find_workaround(self.runs, side, part))
