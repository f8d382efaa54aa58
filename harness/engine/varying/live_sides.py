"""A program that is in memory, and torch.compile as its candidate."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...core.evidence import Evidence, RunConditions
from ..bundles.codec import StoredCall
from ..comparison import Request, examine
from ..live_calls.call_case import CallCase, case_of_call
from ..live_calls.compiling import CompileAfresh, CompileOnce
from ..live_calls.repeated import as_one_call
from ..live_calls.snapshot import Snapshot
from ..numerics.walk import tensor_slots, walk
from ..sides.case import Case
from ..sides.modes import Modes
from ..torch_private.compiled_functions import separate_compiler_state
from ..torch_private.kernels import is_interpreting
from .inputs import Inputs
from .sides import Sides, compiled_for, zeros_and_ones


def tensors_held_by(program: object) -> dict[str, torch.Tensor]:
    return {slot.path: slot.value for slot in tensor_slots(walk(program, "model", {}))}


class LiveSides(Sides):
    def __init__(
        self,
        reference: object,
        calls: list[StoredCall],
        modes: Modes,
        backward: bool,
        request: Request,
    ):
        self.reference = reference
        self.calls = calls
        self.modes = modes
        self.backward = backward
        self.request = request

    def parameters(self) -> dict[str, torch.Tensor]:
        constant = set(map(id, zeros_and_ones(self.reference).values()))
        return {
            path: tensor
            for path, tensor in tensors_held_by(self.reference).items()
            if id(tensor) in constant
        }

    @contextlib.contextmanager
    def changed(self, programs: list[Any], inputs: Inputs) -> Iterator[list[Any]]:
        """The programs themselves, or copies in the variant's dtype and with its parameters."""
        if not inputs.float_dtype and not inputs.parameters:
            yield programs
            return
        with Snapshot(programs, (), {}, keeps_compiled=True).copy(inputs.float_dtype) as copied:
            for tensor, values in self.assignments(copied.target, inputs):
                tensor.data.copy_(values)
            yield copied.target

    def assignments(
        self, programs: list[Any], inputs: Inputs
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        held = tensors_held_by(programs[0])
        for path, values in inputs.parameters.items():
            yield held[path], values

    def call_case(self, program: object, calls: list[StoredCall]) -> CallCase:
        return case_of_call(*as_one_call(program, calls), self.modes, self.backward)

    @abc.abstractmethod
    def case(self, inputs: Inputs) -> CallCase: ...

    @abc.abstractmethod
    def programs(self) -> list[Any]:
        """The reference, and then a hand-written candidate."""

    def snapshot(self, programs: list[Any], inputs: Inputs) -> Snapshot:
        """Takes a snapshot of the programs with the calls as its arguments, to be saved."""
        with self.changed(programs, inputs) as changed:
            return Snapshot(changed, [(call["args"], call["kwargs"]) for call in inputs.calls], {})

    def close(self) -> None:
        """Leave the process as it was."""


class CompiledSides(LiveSides):
    def __init__(self, candidate: CompileAfresh, *common: Any) -> None:
        super().__init__(*common)
        self.candidate = CompileOnce(candidate)
        self.built_for: object = None
        self.compiler_state = contextlib.ExitStack()

    def case(self, inputs: Inputs) -> CallCase:
        with self.changed(self.programs(), inputs) as (reference,):
            return self.call_case(reference, inputs.calls)

    def programs(self) -> list[Any]:
        return [self.reference]

    def close(self) -> None:
        self.compiler_state.close()

    def examine(self, case: Case, inputs: Inputs) -> Evidence:
        assert isinstance(case, CallCase)
        if compiled_for(inputs.change) != self.built_for:
            self.compiler_state.close()
            self.compiler_state.enter_context(
                separate_compiler_state({"fallback_random": True} if case.first.random else {})
            )
            self.built_for = compiled_for(inputs.change)
        return examine(case, self.candidate, self.request).under(
            RunConditions(interpreted=is_interpreting() or None)
        )
