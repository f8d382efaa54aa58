"""Writing down what one live call leaves behind."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from ...core.failures import Refusal
from ..numerics.envelope import finite_rms
from ..numerics.observe import Key, Observation
from ..numerics.tensors import dense
from ..numerics.walk import Slot, gradient_slots, tangent_slots, tensor_slots, walk
from ..sides.observer import Observer
from ..torch_private.compiled_object import CompiledObject
from .snapshot import CallObjects


@dataclass
class CallObserver(Observer):
    call: CallObjects
    subject: CompiledObject
    wanted: Collection[Key] | None = None
    step_of: Callable[[torch.Tensor], str | None] | None = None
    seen: Observation = field(default_factory=Observation)

    def state(self) -> list[Slot]:
        if self.subject.has_own_state:
            return []
        return tensor_slots(self.call.state()) if self.subject.source else self.call.state()

    def inputs(self) -> list[Slot]:
        slots = self.call.inputs()
        return slots + gradient_slots(slots) + tangent_slots(slots)

    def results(self, out: object) -> list[Slot]:
        slots = list(walk(self.subject.results(out), "out"))
        return slots + tangent_slots(slots)

    def before(self) -> None:
        self.given = self.inputs()
        self.held = self.state()
        self.input_marks = self.fingerprints(self.given)
        self.state_marks = self.fingerprints(self.held)

    def measure_inputs(self) -> None:
        for slot in tensor_slots(self.given):
            self.seen.scale = max(self.seen.scale, finite_rms(dense(slot.value)))

    def after(self, out: object) -> list[Slot]:
        """Returns all that the caller can now reach."""
        if isinstance(out, types.GeneratorType):
            raise Refusal("it returns a generator, which runs only later")
        results = self.results(out)
        for slot in results:
            self.keep(0, slot, "output")
        inputs = self.inputs()
        state = self.state()
        changed = self.keep_changed(0, inputs, self.input_marks, "input")
        changed |= self.keep_changed(0, state, self.state_marks, "state")
        self.keep_memory(0, self.given + state + results, results + inputs + state, changed)
        return results + inputs + state
