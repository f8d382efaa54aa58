"""One cell: eager twice, compiled once, and their comparison. The driver turns the evidence into a verdict."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import hashlib
import json
import os
import random
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from .. import torch_private
from ..core import flags
from ..core.evidence import Comparison, EagerRun, Evidence, GeneratorTest, Stage, Trials
from ..core.failures import Unavailable, describe_error
from ..core.jobs import RunCell
from ..core.judge import doubt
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
from ..subjects import device
from ..subjects.candidates import candidate_for
from ..subjects.eager import EagerSide
from ..subjects.generator import follow_from_other_draws, seeded_run, test_generator, with_generator_test
from ..subjects.program import Program
from ..subjects.run import Run
from ..subjects.settings import apply_shared
from ..subjects.training import is_training, measure_losses
from ..subjects.trials import fresh_calls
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
        return Run(self.program, instance, self.candidate.build(instance), follows=follows)

    def failed(self, error: BaseException, evidence: Evidence) -> Evidence:
        failure, facts = describe_error(error), ProgramFacts()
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
        if self.job.trials:
            evidence = self.trials(run, precision, evidence)
        if not evidence.failure and not evidence.faults and any(map(doubt, comparison.outputs)):
            wide, comparison = judge_bundle_wide(self.program, self.candidate, eager[0], comparison)
            evidence = replace(evidence, wide=wide, comparison=comparison)
        if self.job.losses and described.is_training and not evidence.failure:

            def compiled_run(free: bool) -> Observation:
                return self.candidate.observe(self.compiled_run(None)) if free else compiled

            evidence = replace(evidence, losses=measure_losses(self.side, eager[0], compiled_run, precision))
        if eager[0].random and not evidence.failure:
            sample = functools.partial(seeded_run, self.program)
            stands = evidence.faults and not follow_from_other_draws(evidence.faults, sample, eager[0], compiled)
            if not stands and self.candidate.use_own_generator():
                evidence = self.with_own_generator(evidence)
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

    def trials(self, run: Run, precision: Precision, evidence: Evidence) -> Evidence:
        """A pass on the stored input must not hide a failing trial, so the first takes its place."""
        counts: collections.Counter[str] = collections.Counter()
        stored, before = self.program.calls, evidence.compilation
        for trial in range(self.job.trials):
            self.program.calls = fresh_calls(stored, random.Random(f"{self.program.seed}/{trial}").getrandbits(32))
            try:
                first = self.side.plain()
            except Exception:
                counts["unusable"] += 1
                continue
            if run.seen.stateful or not self.side.reusable:
                run = self.compiled_run(None)
            run, found = Run(self.program, run.instance, run.function, follows=first), evidence
            counts["run"] += 1
            self.enter(Stage.COMPILED)
            try:
                compiled = self.candidate.observe(run)
            except Exception as error:
                counts["crashing"] += 1
                compiled, found = first, replace(evidence, failure=describe_error(error))
            self.enter(Stage.JUDGE)
            if compiled.digest() != first.digest():
                seen = self.compare((first, first), compiled, precision)
                counts["differing"] += bool(seen.differing_outputs)
                counts["diverging"] += bool(seen.faulty_outputs)
                counts["outside_tolerance"] += bool(seen.outside_tolerance)
                found = replace(evidence, comparison=seen)
            if (found.failure or found.faults) and not (evidence.failure or evidence.faults):
                evidence = replace(found, failing_trial=trial + 1)
                torch.save({"__calls__": self.program.calls}, self.context.path("trial_input.pt"))
        self.program.calls, after = stored, self.candidate.evidence(None).compilation
        return replace(
            evidence, trials=Trials(**counts, new_graphs=after.graphs - before.graphs if before and after else 0)
        )


def run_cell(job: RunCell, context: Context) -> Evidence:
    cell = CellRun(job, context)
    return replace(cell.run(), stage=cell.stage, seconds=cell.seconds)
