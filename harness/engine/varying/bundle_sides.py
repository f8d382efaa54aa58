"""A bundle and its compiled self."""

from __future__ import annotations

import torch

from ...core.evidence import Evidence
from ...core.variants import Change
from ..bundles.bundle_case import BundleCase
from ..bundles.candidates import BundleCandidate
from ..bundles.codec import StoredCall
from ..bundles.program import Instance
from ..comparison import Request, examine
from ..sides.case import Case
from .inputs import Inputs
from .sides import Sides, compiled_for, zeros_and_ones


def state_paths(instance: Instance) -> dict[int, str]:
    """By which a stored call can assign to each tensor, by its id."""
    return {id(slot.value): slot.path for slot in reversed(instance.state())}


def with_state(calls: list[StoredCall], state: dict[str, torch.Tensor]) -> list[StoredCall]:
    """It is assigned before the first call."""
    first, *rest = calls
    return [{**first, "state": {**first.get("state", {}), **state}}, *rest] if state else calls


class BundleSides(Sides):
    def __init__(self, given: BundleCase, candidate: BundleCandidate, request: Request) -> None:
        self.given = given
        self.candidate = candidate
        self.request = request
        self.calls = given.program.calls
        self.is_cast = given.is_cast
        self.built_for = compiled_for(Change())
        instance = given.load()
        self.reference = instance.entry
        paths = state_paths(instance)
        self.initial = {
            paths[id(one)]: one.detach().cpu().clone()
            for one in zeros_and_ones(instance.model).values()
        }

    def parameters(self) -> dict[str, torch.Tensor]:
        return self.initial

    def stored_calls(self, inputs: Inputs) -> list[StoredCall]:
        return with_state(inputs.calls, inputs.parameters)

    def case(self, inputs: Inputs) -> BundleCase:
        calls = self.stored_calls(inputs)
        if not inputs.float_dtype and not inputs.parameters:
            return self.given.with_calls(calls)
        program = self.given.program.with_calls(calls)
        program.dtype = inputs.float_dtype or program.dtype
        return self.given.of_program(program)

    def examine(self, case: Case, inputs: Inputs) -> Evidence:
        assert isinstance(case, BundleCase)
        change = inputs.change
        has_own_model = bool(inputs.parameters)
        if compiled_for(change) != self.built_for or has_own_model:
            self.candidate.release()
        self.built_for = None if has_own_model else compiled_for(change)
        evidence = examine(case, self.candidate, self.request)
        if case.held is not self.given.held and self.given.reusable and case.reusable:
            self.given.held = case.held  # A run had to build it again.
        return evidence
