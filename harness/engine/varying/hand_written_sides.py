"""A program that is in memory, against another program: its results first,
and then its gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core.evidence import Evidence, Limitation, RunConditions
from ...core.judge import judge
from ...core.judge.failures import lacks_backward
from ...core.variants import Change, Variation
from ...core.verdict import CLEAN, FAILING
from ...core.words import listing, sentences
from ..bundles.codec import CONSTRUCTOR, StoredCall
from ..comparison import Request
from ..live_calls.call_case import CallCase, case_of_call
from ..live_calls.repeated import as_one_call
from ..numerics.tensors import bitwise_equal, is_inexact_type
from ..rewrites.configurations import examine_configurations
from ..rewrites.declared import Declared
from ..rewrites.gradients import HAS_NONE, lack_of_gradients
from ..rewrites.kinks import kinks_of
from ..rewrites.sides import RewriteCandidate, RewriteCase, against_rewrite
from ..sides.case import Case
from ..sides.modes import with_gradients
from ..torch_private.kernels import is_interpreting
from . import validity
from .arguments import Argument, Path, arguments_of, is_named, map_call, require_known, tensors_of
from .inputs import Inputs, NotApplicable
from .live_sides import LiveSides, tensors_held_by

# For which further autotune configurations are begun.
SECONDS_FOR_GIVEN = 60.0
SECONDS_FOR_VARIANT = 5.0


def twin_paths(reference: object, candidate: object) -> dict[str, str] | None:
    """The path of the candidate's tensor for each of the reference's, if each side has exactly what
    the other has.
    """
    own = tensors_held_by(reference)
    left = tensors_held_by(candidate)
    twins = {}
    for path, tensor in own.items():
        equal = [other for other, value in left.items() if bitwise_equal(value, tensor)]
        same = [other for other in equal if left[other] is tensor]
        by_value = [path] if path in equal else equal
        found = same or (by_value if len(by_value) == 1 else [])
        if found:
            twins[path] = found[0]
            del left[found[0]]
    return twins if len(twins) == len(own) and not left else None


def requiring_grad(calls: list[StoredCall], paths: Collection[Path]) -> list[StoredCall]:
    made: dict[int, torch.Tensor] = {}

    def mark(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if path in paths and is_inexact_type(tensor) and id(tensor) not in made:
            made[id(tensor)] = (
                tensor.clone() if tensor.is_inference() else tensor.detach()
            ).requires_grad_()
        return made.get(id(tensor), tensor)

    with torch.inference_mode(False):
        return [map_call(call, mark) for call in calls]


def numbers_of(case: CallCase, calls: list[StoredCall], paths: Collection[Path]) -> list[int]:
    """Returns the numbers by which the case's snapshot knows these arguments."""
    wanted = {
        id(tensor) for call in calls for path, tensor in tensors_of(call).items() if path in paths
    }
    return [
        number for number, tensor in case.snapshot.original.leaves.items() if id(tensor) in wanted
    ]


def in_place_paths(declared: Declared, arguments: list[Argument]) -> set[Path]:
    """Raises Refusal."""
    require_known([one.name for one in arguments], declared.in_place, "to declare in place")
    return {
        one.path for one in arguments if any(is_named(one.name, name) for name in declared.in_place)
    }


def only_forward(why: str) -> Limitation:
    return Limitation("gradients", f"Gradients were not compared, since {why}.")


@dataclass(frozen=True)
class Gradients:
    """The gradients that are compared although nobody has asked."""

    # The arguments that are made to require one. None: there are none.
    implied: Collection[Path] | None = None
    limitations: tuple[Limitation, ...] = ()


class HandWrittenSides(LiveSides):
    is_hand_written = True

    def __init__(
        self, rewrite: object, declared: Declared, finds_gradients: bool, *common: Any
    ) -> None:
        """Raises Refusal if a declaration names no argument."""
        super().__init__(*common)
        self.rewrite = rewrite
        self.declared = declared
        self.finds_gradients = finds_gradients
        self.earlier_calls = 0
        self.has_failed = False  # With the given input.
        self.candidate: RewriteCandidate | None = None  # Of the latest case.
        # Builds both programs with other sizes in the constructor.
        self.build: Callable[[tuple[tuple[int, int], ...]], list[Any]] | None = None
        self.arguments = list(arguments_of(self.calls[0], self.reference, Variation()))
        self.in_place = in_place_paths(declared, self.arguments)

    @functools.cached_property
    def twins(self) -> dict[str, str]:
        return twin_paths(self.reference, self.rewrite) or {}

    def parameters(self) -> dict[str, torch.Tensor]:
        """None where the candidate has a tensor of its own,
        which it may have computed from them.
        """
        return super().parameters() if self.twins else {}

    def assignments(
        self, programs: list[Any], inputs: Inputs
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        yield from super().assignments(programs, inputs)
        for held in map(tensors_held_by, programs[1:]):
            yield from (
                (held[self.twins[path]], values) for path, values in inputs.parameters.items()
            )

    def programs(self) -> list[Any]:
        return [self.reference, self.rewrite]

    def programs_for(self, inputs: Inputs) -> list[Any]:
        sizes = inputs.calls[0].get(CONSTRUCTOR, {})
        if not self.build or sizes == self.calls[0].get(CONSTRUCTOR, {}):
            return self.programs()
        try:
            return self.build(tuple(sizes.items()))
        except Exception as error:
            raise NotApplicable from error

    def pair(
        self, inputs: Inputs, implied: Collection[Path] | None = None
    ) -> tuple[RewriteCase, RewriteCandidate]:
        """With `implied`, it has a backward pass in any case."""
        calls = requiring_grad(inputs.calls, implied) if implied else inputs.calls
        modes = self.modes if implied is None else with_gradients(self.modes)
        with self.changed(self.programs_for(inputs), inputs) as (reference, rewrite):
            plain = case_of_call(
                *as_one_call(reference, calls), modes, self.backward or implied is not None
            )
            plain.earlier_calls = self.earlier_calls
            case, candidate = against_rewrite(plain, as_one_call(rewrite, calls)[0])

        candidate.in_place = [
            plain.paths[number] for number in numbers_of(plain, calls, self.in_place)
        ]
        candidate.is_called_again = len(calls) > 1
        for number in numbers_of(candidate.own, calls, self.in_place):
            candidate.own.snapshot.is_leaf[number] = False  # Autograd lets nothing write to a leaf.
        if implied is not None:
            candidate.has_implied_gradients = True
            candidate.own.implied = [
                plain.paths[number] for number in numbers_of(plain, calls, implied)
            ]
        return case, candidate

    def case(self, inputs: Inputs) -> RewriteCase:
        case, self.candidate = self.pair(inputs)
        return case

    @functools.cached_property
    def gradients(self) -> Gradients:
        """Chooses the gradients of all floating inputs if both sides take that, or else of the
        first, since a mask may have none.
        """
        given = tensors_of(self.calls[0])
        floats = [
            one
            for one in self.arguments
            if is_inexact_type(one.given) and not given[one.path].requires_grad
        ]
        lacks = []
        for amount in dict.fromkeys([len(floats), min(len(floats), 1), 0]):
            implied = [one.path for one in floats[:amount]]
            case, candidate = self.pair(Inputs(Change(), self.calls), implied)
            forward = replace(case, seeded_backward=False)
            if forward.first.error or not forward.first.differentiable:
                continue
            if lack := lack_of_gradients(forward, candidate):
                lacks.append(only_forward(lack))
                continue
            others = (
                "The gradients of "
                f"{listing(one.name for one in floats[amount:])} were not compared."
            )
            return Gradients(implied, (Limitation("gradients", others),) if lacks else ())
        return Gradients(None, tuple(lacks[:1]))

    def examine_pair(
        self, case: RewriteCase, candidate: RewriteCandidate, inputs: Inputs, request: Request
    ) -> Evidence:
        """Other values alone seldom tell one autotune configuration from another."""
        is_given = inputs.change == Change()
        takes_each = inputs.change.kind != "values" or self.has_failed
        seconds = SECONDS_FOR_GIVEN if is_given else SECONDS_FOR_VARIANT if takes_each else 0.0
        evidence = examine_configurations(case, candidate, request, seconds, times_them=is_given)
        are_all_gradients = all(
            fault.role == "gradient" and fault.differences for fault in evidence.faults
        )
        if evidence.faults and are_all_gradients:
            with contextlib.suppress(Exception):  # Not every reference runs in float64.
                candidate.kinks = kinks_of(
                    case, [(fault.call, fault.path) for fault in evidence.faults]
                )
        if candidate.kinks:
            evidence = examine_configurations(
                case, candidate, request, seconds, times_them=is_given
            )
        self.has_failed |= is_given and judge(evidence).verdict in FAILING
        return evidence.under(RunConditions(interpreted=is_interpreting() or None))

    def with_gradients(self, forward: Evidence, inputs: Inputs, request: Request) -> Evidence:
        """The results have passed."""
        if self.gradients.implied is None:
            return forward.limited_by(*self.gradients.limitations)
        case, candidate = self.pair(inputs, self.gradients.implied)
        if case.first.error or not validity.is_finite(case.first):
            return forward.limited_by(
                only_forward("the reference has no finite ones for this input")
            )
        both = self.examine_pair(case, candidate, inputs, request)
        judgement = judge(both)
        if lacks_backward(both.failure):
            self.gradients = Gradients(None, (only_forward(HAS_NONE),))
            return forward.limited_by(*self.gradients.limitations)
        if judgement.verdict not in CLEAN | FAILING:
            text = sentences(
                "Gradients could not be compared.", judge(replace(both, limitations=None)).reason
            )
            return forward.limited_by(Limitation("gradients", text))
        if judgement.verdict == "identical" and judge(forward).verdict != "identical":
            both, forward = forward, both
        return both.limited_by(*forward.limitations or (), *self.gradients.limitations)

    def examine(self, case: Case, inputs: Inputs) -> Evidence:
        return self.examine_with(case, inputs, self.request)

    def examine_with(self, case: Case, inputs: Inputs, request: Request) -> Evidence:
        assert self.candidate and isinstance(case, RewriteCase)
        evidence = self.examine_pair(case, self.candidate, inputs, request)
        goes_on = self.finds_gradients and validity.has_one_gradient(inputs.change)
        return (
            self.with_gradients(evidence, inputs, request)
            if goes_on and judge(evidence).verdict in CLEAN
            else evidence
        )
