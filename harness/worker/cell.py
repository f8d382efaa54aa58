"""One cell: eager twice, compiled once, and their comparison. The driver turns the evidence into a verdict."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import hashlib
import json
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from .. import torch_private
from ..core import flags
from ..core.evidence import Comparison, EagerRun, Evidence, Failure, GeneratorTest, Stage
from ..core.failures import Unavailable, describe_error
from ..core.jobs import RunCell
from ..core.judge import doubt, judge
from ..core.private_text import strings_in
from ..core.protocol import Context
from ..core.serial import to_json
from ..numerics import answer
from ..numerics.compare import Comparer, trouble
from ..numerics.facts import ProgramFacts
from ..numerics.noise import Noise
from ..numerics.observe import Observation
from ..numerics.precision import Precision, tf32_state, working_precision
from ..numerics.replay import Replay
from ..numerics.tensors import COMPLEX_OF, dtype_name
from ..numerics.walk import MODEL_MODULE
from ..recording.stripped import strings_of_calls
from ..subjects import device
from ..subjects.candidates import candidate_for
from ..subjects.draw_order import follow_from_another_order
from ..subjects.eager import EagerSide
from ..subjects.generator import follow_from_other_draws, seeded_run, test_generator, with_generator_test
from ..subjects.program import Program
from ..subjects.run import Run
from ..subjects.settings import apply_shared
from ..subjects.training import is_training, measure_losses
from ..subjects.trials import TrialLog, fresh_calls
from ..subjects.widening import judge_bundle_wide

torch_private.import_compiler()  # See `perform`.

T = TypeVar("T")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
MANY_CALLS = 8
SHARED_LIMIT = 256 << 20


def shared(
    folder: str | None, key: object, compute: Callable[[], T], fits: Callable[[T], bool] = lambda value: True
) -> T:
    """Do once what several cells of this run need. The folder is private to the run."""
    if folder is None:
        return compute()
    path = Path(folder, hashlib.sha256(json.dumps(to_json(key), sort_keys=True).encode()).hexdigest()[:32])
    with contextlib.suppress(Exception):
        kept: T = torch.load(path, weights_only=False)
        return kept
    value = compute()
    if fits(value):
        with contextlib.suppress(OSError, RuntimeError):
            partial = path.with_suffix(f".{os.getpid()}")
            torch.save(value, partial)
            partial.replace(path)
    return value


def size_of(observation: Observation) -> int:
    return sum(v.numel() * v.element_size() for v in observation.values.values() if isinstance(v, torch.Tensor))


def keep_freed_memory() -> None:
    """Judging makes many large temporaries, and glibc would hand each back and fault it in again."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


class CellRun:
    def __init__(self, job: RunCell, context: Context) -> None:
        self.job, self.context, self.settings = job, context, job.program.settings
        self.seconds: dict[str, float] = {}
        self.strings: list[str] = []  # The model's own, which no message of the compiler's may repeat.
        self.stage, self.since = Stage.START, time.monotonic()
        self.enter(Stage.SETUP)
        device.prepare(job.program.device)
        self.candidate = candidate_for(job, context)
        gc.freeze()  # No later collection need look through torch itself.
        apply_shared(self.settings)
        self.enter(Stage.LOAD)
        self.program = Program(job.program)
        if self.program.lacks_triton():
            raise Unavailable("the repro has its own Triton kernels, which need a GPU or --device triton-interpreter")
        self.side = EagerSide(self.program)
        seen_by_eager = {key: value for key, value in self.settings.items() if flags.affects_eager(key)}
        self.eager_key = [context.build, replace(job.program, settings=seen_by_eager), len(self.program.calls)]

    def enter(self, stage: Stage) -> None:
        now = time.monotonic()
        self.seconds[self.stage.value] = round(self.seconds.get(self.stage.value, 0) + now - self.since, 3)
        self.stage, self.since = stage, now
        self.context.enter(stage)

    def run_eager(self) -> tuple[Observation, Observation]:
        def compute() -> tuple[Observation, Observation, bool]:
            kernels = torch_private.kernels_generated()
            self.side.instance()
            self.enter(Stage.EAGER)
            first, second = self.side.twice()
            first.ran_kernels = torch_private.kernels_generated() > kernels
            return first, second, self.side.reusable

        first, second, self.side.reusable = shared(
            self.context.shared, self.eager_key, compute, lambda kept: size_of(kept[0]) < SHARED_LIMIT
        )
        # Replays of a backward pass will need more memory than keeping the model does, and building it is slow.
        if not self.side.reusable or "gradient" not in first.roles.values():
            self.side.release()
        dtype = self.program.dtype
        if dtype and not {dtype_name(dtype), dtype_name(COMPLEX_OF.get(dtype, dtype))} & first.dtypes:
            raise Unavailable(f"nothing in the repro could be cast to {dtype_name(dtype)}")
        if self.program.device not in first.devices and first.devices:
            raise Unavailable(f"nothing in the repro could be moved to {self.program.device}")
        return first, second

    def describe_eager(self, seen: Observation) -> EagerRun:
        brief = shared(self.context.shared, [self.eager_key, "answer"], lambda: answer.summarise(seen))
        tf32 = tf32_state() if self.program.device == "cuda" else None
        ran = len(self.program.calls), sorted(seen.dtypes), sorted(seen.devices)
        randomness = seen.random, bool(self.settings.get("fallback_random"))
        return EagerRun(*ran, *randomness, tf32, brief, is_training(seen), seen.has_marks, seen.ran_kernels)

    def compiled_run(self, follows: Observation | None) -> Run:
        instance = self.program.instantiate()
        self.strings = list(strings_in([instance.model, sys.modules[MODEL_MODULE]]))
        return Run(self.program, instance, self.candidate.build(instance), follows=follows)

    def describe(self, error: BaseException) -> Failure:
        return describe_error(error, self.strings, strings_of_calls(self.program))

    def failed(self, error: BaseException, evidence: Evidence) -> Evidence:
        failure, facts = self.describe(error), ProgramFacts()
        if isinstance(error, torch.linalg.LinAlgError):
            with contextlib.suppress(Exception):
                self.side.replay((), Replay(Noise(0, 1), Precision(), facts))
        undefined = next((name for name, what in facts.undefined.items() if what.may_raise), None)
        return replace(
            self.candidate.evidence(failure), eager=evidence.eager, failure=failure, undefined_failure=undefined
        )

    def with_own_generator(self, evidence: Evidence) -> Evidence:
        """Users compile without fallback_random, so what fails here fails for them."""
        assert evidence.eager and evidence.comparison
        self.enter(Stage.COMPILED)
        try:
            self.candidate.observe(self.compiled_run(None))
        except Exception as error:
            return self.failed(error, Evidence(eager=replace(evidence.eager, fallback_random=False)))
        self.enter(Stage.JUDGE)
        try:
            test, faults = test_generator(self.program, self.candidate)
        except Exception as error:  # A program may refuse some draws, or to be called again.
            test, faults = GeneratorTest(0, None, trouble(error)), []
        return with_generator_test(evidence, test, faults)

    def with_random_numbers(self, evidence: Evidence, eager: Observation, compiled: Observation) -> Evidence:
        faults, sample = evidence.faults, functools.partial(seeded_run, self.program)
        asks_for_eagers = self.job.program.settings.get("fallback_random")
        if (faults and asks_for_eagers) or evidence.failing_trial or evidence.inconclusive_trial:
            return evidence
        other_numbers = bool(faults) and follow_from_other_draws(faults, sample, eager, compiled)
        self.side.follows = eager
        other_order = (
            bool(faults) and not other_numbers and follow_from_another_order(faults, self.side, eager, compiled)
        )
        if faults and not (other_numbers or other_order):
            return evidence
        if self.candidate.use_own_generator():
            return self.with_own_generator(evidence)
        return with_generator_test(evidence, GeneratorTest(0, None), []) if other_order else evidence

    def run(self) -> Evidence:
        eager = self.run_eager()
        if eager[0].random:  # Inductor's own generator gives other numbers from the same seed.
            self.settings = {"fallback_random": True, **self.settings}
        described = self.describe_eager(eager[0])
        self.enter(Stage.SETUP)
        self.candidate.prepare(self.settings)
        run = self.compiled_run(eager[0])
        self.enter(Stage.COMPILED)
        try:
            compiled = self.candidate.observe(run)
        except Unavailable:
            raise
        except BaseException as error:
            return self.failed(error, Evidence(eager=described))
        evidence = replace(self.candidate.evidence(None), eager=described)
        if not self.job.trials:
            del run
            self.candidate.release()
            gc.collect()  # If a kernel wrote out of bounds, freeing its memory should fail in this stage.
        self.enter(Stage.JUDGE)
        keep_freed_memory()
        precision = working_precision(self.job.program.device, bool(self.settings.get("freezing")))
        # Flag sets that give the very same results need to be judged only once.
        results = described.eager_answer.digest, compiled.digest()
        key = [self.eager_key, results, repr(precision), self.job.tolerance, self.job.listed]
        comparison = shared(self.context.shared, key, lambda: self.compare(eager, compiled, precision))
        reduced = {"matmul": precision.matmul, "conv": precision.conv}
        evidence = replace(evidence, comparison=comparison, reduced_precision=reduced)
        trials = self.trials(run, precision, evidence) if self.job.trials else None
        evidence = self.with_second_look(evidence, eager[0])
        if trials:
            evidence = trials.beside(evidence)
        if self.job.losses and described.is_training and not evidence.failure:

            def compiled_run(free: bool) -> Observation:
                return self.candidate.observe(self.compiled_run(None)) if free else compiled

            evidence = replace(evidence, losses=measure_losses(self.side, eager[0], compiled_run, precision))
        if eager[0].random and not evidence.failure:
            evidence = self.with_random_numbers(evidence, eager[0], compiled)
        self.enter(Stage.COMPILED if evidence.failure else Stage.DONE)
        return evidence

    def compare(
        self, eager: tuple[Observation, Observation], compiled: Observation, precision: Precision
    ) -> Comparison:
        self.side.follows = eager[0]
        if len(self.program.calls) >= MANY_CALLS:  # Most faults show at once, and then no more need be replayed.
            firsts = (eager[0].first_call(), eager[1].first_call()), compiled.first_call()
            found = Comparer(self.side, *firsts, precision, self.job.tolerance).run(self.job.listed)
            if found.faulty_outputs:
                return found
        return Comparer(self.side, eager, compiled, precision, self.job.tolerance).run(self.job.listed)

    def with_second_look(self, evidence: Evidence, eager: Observation) -> Evidence:
        comparison = evidence.comparison
        if comparison is None or evidence.faults or not any(map(doubt, comparison.outputs)):
            return evidence
        wide, comparison = judge_bundle_wide(self.program, self.candidate, eager, comparison)
        return replace(evidence, wide=wide, comparison=comparison)

    def trial(self, run: Run, precision: Precision, stored: Evidence) -> Evidence:
        """On the program's present calls, whose eager run the given run follows."""
        assert run.follows
        self.enter(Stage.COMPILED)
        try:
            compiled = self.candidate.observe(run)
        except Exception as error:
            return replace(stored, failure=self.describe(error), comparison=None, stage=Stage.COMPILED)
        finally:
            self.enter(Stage.JUDGE)
        if compiled.digest() == run.follows.digest():
            return replace(stored, comparison=Comparison([], len(compiled.values), 0, 0, 0, None, None))
        return replace(stored, comparison=self.compare((run.follows, self.side.plain()), compiled, precision))

    def trials(self, run: Run, precision: Precision, evidence: Evidence) -> TrialLog:
        log, stored = TrialLog(self.context.path("trial_input.pt")), self.program.calls
        in_doubt: list[tuple[int, Evidence]] = []

        def choose_inputs(number: int) -> None:
            seed = random.Random(f"{self.program.seed}/{number - 1}").getrandbits(32)
            self.program.calls = fresh_calls(stored, seed)

        for number in range(1, self.job.trials + 1):
            choose_inputs(number)
            try:
                first = self.side.plain()
            except Exception:
                log.counts["unusable"] += 1
                continue
            if run.seen.stateful or not self.side.reusable:
                run = self.compiled_run(None)
            run = Run(self.program, run.instance, run.function, follows=first)
            found = self.trial(run, precision, evidence)
            if judge(found).verdict == "inconclusive":
                in_doubt.append((number, found))
            else:
                log.add(number, found, self.program.calls)
        before, after = evidence.compilation, self.candidate.evidence(None).compilation
        log.counts["new_graphs"] = after.graphs - before.graphs if before and after else 0
        for number, found in in_doubt:  # Last, since a run in float64 drops what was compiled.
            choose_inputs(number)
            log.add(number, self.with_second_look(found, self.side.plain()), self.program.calls)
        self.program.calls = stored
        return log


def run_cell(job: RunCell, context: Context) -> Evidence:
    cell = CellRun(job, context)
    return replace(cell.run(), stage=cell.stage, seconds=cell.seconds)
