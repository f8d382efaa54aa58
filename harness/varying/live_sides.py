"""A program that is in memory, against torch.compile or against another program."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..comparison import Request, examine
from ..core.evidence import Evidence
from ..numerics.tensors import bitwise_equal
from ..numerics.walk import tensor_slots, walk
from ..subjects.case import Case
from ..subjects.codec import StoredCall
from ..subjects.modes import Modes
from ..torch_private.compiled_functions import separate_compiler_state
from ..torch_private.own_kernels import is_interpreting
from ..watching.call_case import CallCase, case_of_call
from ..watching.compiling import CompileAfresh, CompileOnce
from ..watching.repeated import as_one_call
from ..watching.rewrites import RewriteCandidate, RewriteCase, against_rewrite
from ..watching.snapshot import Snapshot
from .inputs import Inputs
from .sides import Sides, compiled_for, zeros_and_ones


def tensors_held_by(program: object) -> dict[str, torch.Tensor]:
    return {slot.path: slot.value for slot in tensor_slots(walk(program, "model", {}))}


def twin_paths(reference: object, candidate: object) -> dict[str, str] | None:
    """The path of the candidate's tensor for each of the reference's, if each side has exactly what the other has."""
    own = tensors_held_by(reference)
    left = tensors_held_by(candidate)
    twins = {}
    for path, tensor in own.items():
        equal = [other for other, value in left.items() if bitwise_equal(value, tensor)]
        same = [other for other in equal if left[other] is tensor]
        if found := same or ([path] if path in equal else equal if len(equal) == 1 else []):
            twins[path] = found[0]
            del left[found[0]]
    return twins if len(twins) == len(own) and not left else None


class LiveSides(Sides):
    def __init__(self, reference: object, calls: list[StoredCall], modes: Modes, backward: bool, request: Request):
        self.reference = reference
        self.calls = calls
        self.modes = modes
        self.backward = backward
        self.request = request

    def parameters(self) -> dict[str, torch.Tensor]:
        constant = set(map(id, zeros_and_ones(self.reference).values()))
        return {path: tensor for path, tensor in tensors_held_by(self.reference).items() if id(tensor) in constant}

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

    def assignments(self, programs: list[Any], inputs: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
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
        """Of the programs with the calls as its arguments, to be saved."""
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
        return replace(examine(case, self.candidate, self.request), interpreted=is_interpreting() or None)


class HandWrittenSides(LiveSides):
    is_hand_written = True

    def __init__(self, rewrite: object, *common: Any) -> None:
        super().__init__(*common)
        self.rewrite = rewrite
        self.candidate: RewriteCandidate | None = None  # Of the latest case.

    @functools.cached_property
    def twins(self) -> dict[str, str]:
        return twin_paths(self.reference, self.rewrite) or {}

    def parameters(self) -> dict[str, torch.Tensor]:
        """None where the candidate has a tensor of its own, which it may have computed from them."""
        return super().parameters() if self.twins else {}

    def assignments(self, programs: list[Any], inputs: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        yield from super().assignments(programs, inputs)
        for held in map(tensors_held_by, programs[1:]):
            yield from ((held[self.twins[path]], values) for path, values in inputs.parameters.items())

    def case(self, inputs: Inputs) -> CallCase:
        with self.changed(self.programs(), inputs) as (reference, rewrite):
            own_call = as_one_call(rewrite, inputs.calls)[0]
            case, self.candidate = against_rewrite(self.call_case(reference, inputs.calls), own_call)
        return case

    def programs(self) -> list[Any]:
        return [self.reference, self.rewrite]

    def examine(self, case: Case, inputs: Inputs) -> Evidence:
        return self.examine_with(case, self.request)

    def examine_with(self, case: Case, request: Request) -> Evidence:
        assert self.candidate and isinstance(case, RewriteCase)
        return replace(examine(case, self.candidate, request), interpreted=is_interpreting() or None)
