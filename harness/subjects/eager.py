"""The eager side of a cell: plain runs, the float64 run and replays, each from the same initial state."""

from __future__ import annotations

import abc
import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch

from .. import torch_private
from ..numerics.facts import ProgramFacts
from ..numerics.observe import Key, Observation, fingerprint, unsteady_keys
from ..numerics.reference import Widen
from ..numerics.replay import Replay, rounded_bias_correction
from ..numerics.rules.exact import ReinterpretsBits
from ..numerics.tensors import FLOATS, convert_in_place
from ..numerics.walk import tensor_slots
from .program import Instance, Program, convert_instance
from .run import Run

FROM_NUMPY = ("from_numpy", "as_tensor", "asarray", "tensor")


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = tuple(body_fn(*carried_inputs))
    return tuple(carried_inputs)


@contextlib.contextmanager
def plain_control_flow(namespace: dict[str, Any]) -> Iterator[None]:
    """Torch's own compile themselves even in eager, and so cannot be replayed. These are what it documents them as."""
    with contextlib.ExitStack() as stack:
        for plain in (cond, while_loop):
            owners = torch_private.control_flow_owners(plain.__name__)
            real = [getattr(owner, plain.__name__) for owner in owners]
            imported = {name: plain for name, value in namespace.items() if any(value is one for one in real)}
            stack.callback(namespace.update, {name: namespace[name] for name in imported})
            namespace.update(imported)
            for owner in owners:
                stack.enter_context(mock.patch.object(owner, plain.__name__, plain))
        yield


class Eager(abc.ABC):
    """All that a comparison asks of eager, given one way to run it afresh."""

    @abc.abstractmethod
    def observe(self, wanted: Collection[Key] | None, mode: Any = None, wide: bool = False) -> Observation: ...

    @abc.abstractmethod
    def initial(self, wanted: Collection[Key]) -> dict[Key, Any]: ...

    @abc.abstractmethod
    def autocasts(self) -> list[torch.dtype]: ...

    def release(self) -> None:  # noqa: B027
        """Drop whatever a failed run may have spoilt."""

    def plain(self, wanted: Collection[Key] | None = None) -> Observation:
        return self.observe(wanted)

    def replay(self, wanted: Collection[Key], mode: Replay) -> Observation:
        with rounded_bias_correction(mode.noise):
            return self.observe(wanted, mode)

    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation:
        try:
            return self.observe(wanted, Widen(facts), wide=True)
        except ReinterpretsBits:
            raise
        except Exception:
            return self.observe(wanted, wide=True)  # Higher-order operators do not run under a mode.

    def operators(self) -> set[str]:
        """By the profiler, which also sees into what no replay can enter."""
        with torch.autograd.profiler.profile() as profile:
            self.observe(())
        return {event.name for event in profile.function_events}

    def uses_numpy(self) -> bool:
        """Whether an array passes to or from torch while the program runs, or is among its values."""
        crossings = list[bool]()

        def watched(real: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = real(*args, **kwargs)
                crossings.extend(type(value).__name__ == "ndarray" for value in (result, *args))
                return result

            return call

        with contextlib.ExitStack() as stack:
            for owner, name in ((torch.Tensor, "numpy"), *((torch, name) for name in FROM_NUMPY)):
                stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
            self.observe(())
        return any(crossings)


def steps_seen_by(mode: Any) -> Callable[[torch.Tensor], str | None] | None:
    return mode.facts.steps.get if isinstance(mode, Replay) and mode.facts else None


class EagerSide(Eager):
    """Builds the model again for every run, unless runs are seen to leave it untouched."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.reusable = False
        self.held: Instance | None = None
        self.follows: Observation | None = None  # Whose state replays and the float64 run start each call from.

    def instance(self) -> Instance:
        if self.held is None or not self.reusable:
            self.release()
            self.held = self.program.instantiate()
        return self.held

    def release(self) -> None:
        if self.held is not None:
            self.held = None
            gc.collect()

    def twice(self) -> tuple[Observation, Observation]:
        first = self.plain()
        self.reusable = not first.stateful and not any("state" in call for call in self.program.calls)
        second = self.plain()
        if not unsteady_keys(first, second):
            return first, first
        if self.reusable:  # Perhaps state that we cannot see.
            self.reusable = False
            second = self.plain()
        return first, second

    def initial(self, wanted: Collection[Key]) -> dict[Key, Any]:
        """What these inputs and parts of the state hold if the calls do nothing."""
        return Run(self.program, self.instance(), lambda *args, **kwargs: None, wanted=wanted).observe().values

    def uses_numpy(self) -> bool:
        self.instance()  # Arrays that only go into building the model do not count.
        with mock.patch.object(self, "reusable", True):
            return super().uses_numpy()

    def autocasts(self) -> list[torch.dtype]:
        return list(filter(None, map(self.program.autocast, self.program.calls)))

    def observe(self, wanted: Collection[Key] | None, mode: Any = None, wide: bool = False) -> Observation:
        if mode is None and not wide:
            return Run(self.program, self.instance(), wanted=wanted).observe()
        program = self.program.in_float64() if wide else self.program
        run = Run(program, self.instance(), mode=mode, wanted=wanted, follows=self.follows, step_of=steps_seen_by(mode))
        width = self.widened(run.instance) if wide else contextlib.nullcontext()
        with width, plain_control_flow(run.instance.namespace):
            return run.observe()

    @contextlib.contextmanager
    def widened(self, instance: Instance) -> Iterator[None]:
        """Building a large model takes longer than running it, so it is kept if narrowing it again restores it."""

        def marks() -> list[tuple[str, Any]]:
            return [(slot.path, fingerprint(slot.value)) for slot in instance.state()]

        tensors = [(slot.value, slot.value.dtype) for slot in tensor_slots(instance.state())]
        before, restored = marks() if self.reusable else None, False
        try:
            convert_instance(instance, torch.float64)
            yield
            for dtype in {dtype for _, dtype in tensors} & set(FLOATS) if before else ():
                convert_in_place([tensor for tensor, was in tensors if was == dtype], instance.device, dtype)
            restored = marks() == before
        finally:
            if not restored:
                self.release()
