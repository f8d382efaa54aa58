"""A bundle as a case: plain runs, the float64 run and replays, each from the same initial state."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ...core.evidence import Failure
from ...core.failures import Refusal, Unavailable, describe_error
from ...core.private_text import strings_in
from ..numerics.observe import Key, Observation, Values, fingerprint, unsteady_keys
from ..numerics.precision import Precision, working_precision
from ..numerics.tensors import FLOATS, convert_in_place
from ..numerics.walk import MODEL_MODULE, argument_slots, tensor_slots
from ..sides.case import Case, steps_seen_by
from ..sides.sampler import Move, Sampler
from ..torch_private import DispatchMode
from ..torch_private.control_flow import plain_control_flow
from .codec import StoredCall, without_random_state
from .program import Instance, Program, convert_instance, without_compilation
from .run import Run

StringsOfCalls = Callable[[Program], list[object]]


class BundleCase(Case):
    """Builds the model again for every run, unless runs are seen to leave it untouched."""

    def __init__(
        self, program: Program, strings_of_calls: StringsOfCalls = lambda program: []
    ) -> None:
        self.program = program
        self.is_cast = program.dtype is not None
        self.strings_of_calls = strings_of_calls
        self.strings_of_model: list[str] = []
        self.is_free = False
        self.reusable = False
        self.held: Instance | None = None
        self.held_is_unused = False

    def of_program(self, program: Program) -> BundleCase:
        other = BundleCase(program, self.strings_of_calls)
        other.strings_of_model = self.strings_of_model
        other.is_free = self.is_free
        return other

    def with_calls(self, calls: list[StoredCall]) -> BundleCase:
        """It takes over the model, where that need not be built again."""
        other = self.of_program(self.program.with_calls(calls))
        other.precision = self.precision
        if self.reusable:
            other.reusable = True
            other.held = self.instance()
        return other

    def in_float64(self) -> BundleCase:
        self.release()
        return self.of_program(self.program.in_float64())

    def running_freely(self) -> BundleCase:
        other = self.of_program(self.program)
        other.is_free = True
        return other

    def without_backward(self) -> BundleCase:
        program = self.program
        calls = [
            {**call, "grad": program.grad_mode(call).replace("backward", "enabled")}
            for call in program.calls
        ]
        return self.of_program(program.with_calls(calls))

    @property
    def calls(self) -> int:
        return len(self.program.calls)

    @property
    def follows(self) -> Observation | None:
        """Whose state each call starts from, in every run but a plain one."""
        return None if self.is_free else self.first

    def new_instance(self) -> Instance:
        instance = self.program.instantiate()
        self.strings_of_model = list(strings_in([instance.model, sys.modules[MODEL_MODULE]]))
        return instance

    def load(self) -> Instance:
        """Build the model for the next run."""
        if self.held is None or not (self.reusable or self.held_is_unused):
            self.release()
            self.held = self.program.instantiate()
            self.held_is_unused = True
        return self.held

    def instance(self) -> Instance:
        instance = self.load()
        self.held_is_unused = False
        return instance

    def release(self) -> None:
        if self.held is not None:
            self.held = None
            gc.collect()

    def observe_first(self) -> Observation:
        run = Run(self.program, self.instance())
        try:
            return run.observe()
        except (Refusal, Unavailable):
            raise
        except Exception as error:
            self.strings_of_model = list(
                strings_in([run.instance.model, sys.modules[MODEL_MODULE]])
            )
            self.release()
            return Observation(error=error, failed_call=run.calls_done)

    def run_twice(self) -> None:
        """Find out whether one model can serve for all runs."""
        first = self.first
        if first.error:
            return
        self.reusable = not first.stateful and not any(
            "state" in call for call in self.program.calls
        )
        second = self.plain()
        if not unsteady_keys(first, second):
            second = first
        elif self.reusable:  # Perhaps state that we cannot see.
            self.reusable = False
            second = self.plain()
        self.again = second

    def initial(self, wanted: Collection[Key]) -> Values:
        return (
            Run(self.program, self.instance(), lambda *args, **kwargs: None, wanted=wanted)
            .observe()
            .values
        )

    def uses_numpy(self) -> bool:
        self.load()  # Arrays that only go into building the model do not count.
        return super().uses_numpy()

    def autocasts(self) -> list[torch.dtype]:
        return list(filter(None, map(self.program.autocast, self.program.calls)))

    def measure_precision(self) -> Precision:
        return Precision() if self.program.widened else working_precision(self.program.spec.device)

    def describe_failure(self, error: BaseException) -> Failure:
        return describe_error(error, self.strings_of_model, self.strings_of_calls(self.program))

    def sample(self, seed: int) -> Observation:
        program = with_free_draws(self.program, self.calls)
        return Run(program, program.instantiate(), seed=seed).observe()

    def sampler(self) -> Sampler:
        def uncompiled(instance: Instance) -> Callable[..., object]:
            function: Callable[..., object] = without_compilation()(instance.entry.__call__)
            return function

        return BundleSampler(self, uncompiled, Run.observe)

    def observe(
        self, wanted: Collection[Key] | None, mode: DispatchMode | None = None, wide: bool = False
    ) -> Observation:
        if mode is None and not wide:
            return Run(self.program, self.instance(), wanted=wanted).observe()
        follows = self.follows
        program = self.program.in_float64() if wide else self.program
        run = Run(
            program,
            self.instance(),
            mode=mode,
            wanted=wanted,
            follows=follows,
            step_of=steps_seen_by(mode),
        )
        width = self.widened(run.instance) if wide else contextlib.nullcontext()
        with width, plain_control_flow():
            return run.observe()

    @contextlib.contextmanager
    def widened(self, instance: Instance) -> Iterator[None]:
        """Building a large model takes longer than running it, so it is kept if narrowing it again
        restores it.
        """

        def marks() -> list[tuple[str, object]]:
            return [(slot.path, fingerprint(slot.value)) for slot in instance.state()]

        tensors = [(slot.value, slot.value.dtype) for slot in tensor_slots(instance.state())]
        before = marks() if self.reusable else None
        is_restored = False
        try:
            convert_instance(instance, torch.float64)
            yield
            if before is not None:
                for dtype in FLOATS:
                    convert_in_place(
                        [tensor for tensor, was in tensors if was == dtype], instance.device, dtype
                    )
                is_restored = marks() == before
        finally:
            if not is_restored:
                self.release()


def with_free_draws(program: Program, count: int) -> Program:
    """Its first calls, without the random state that a recording holds for each."""
    return program.with_calls(list(map(without_random_state, program.calls[:count])))


class BundleSampler(Sampler):
    """Every sample starts from the state that eager's first call left, in which both sides have all
    that it creates.
    """

    def __init__(
        self,
        case: BundleCase,
        build: Callable[[Instance], Callable[..., object]],
        observe: Callable[[Run], Observation],
    ) -> None:
        self.case = case
        self.program = with_free_draws(case.program, 1)
        self.instance = self.program.instantiate()
        self.function = build(self.instance)
        self.observe = observe
        self.cotangent_seed = self.program.seed
        self.start: Observation | None = None
        self.sample(0)
        self.start = state_before_first_call(case.first)

    def sample(self, seed: int, move: Move | None = None) -> Observation:
        def call(*args: Any, **kwargs: Any) -> object:
            if move:
                move(argument_slots(args, kwargs) + self.instance.state())
            return self.function(*args, **kwargs)

        return self.observe(Run(self.program, self.instance, call, follows=self.start, seed=seed))

    def in_float64(self, wanted: Collection[Key]) -> Observation:
        return self.case.reference(wanted, None)


def state_before_first_call(seen: Observation) -> Observation:
    """The state that a run's first call left, as if a call before it had."""
    paths = [path for (call, path), role in seen.roles.items() if call == 0 and role == "state"]
    return Observation(
        {(-1, path): seen.values[0, path] for path in paths},
        {(-1, path): "state" for path in paths},
    )
