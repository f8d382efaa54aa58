"""The reference and a hand-written candidate, as the two sides of a comparison.

The candidate is only ever given the dtypes of the call, since a kernel may take any memory for its
own type.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ...core.evidence import Evidence, Failure, Limitation, Proof, Rewrite
from ...core.words import count, listing
from .. import torch_private
from ..live_calls.aside import Side
from ..live_calls.call_case import CallCase
from ..live_calls.call_observer import CallObserver
from ..live_calls.snapshot import CallObjects, Snapshot
from ..numerics.facts import ProgramFacts
from ..numerics.observe import Key, Observation, root
from ..numerics.replay import Replay
from ..numerics.tensors import bitwise_equal
from ..numerics.walk import Label, Slot, tensor_slots
from ..sides.candidate import Candidate
from ..sides.case import steps_seen_by
from ..torch_private import DispatchMode
from ..torch_private.kernels import checked_kernels, noisy_kernels, sampled_kernels
from ..torch_private.kernels.sample import CannotSample, Sample, TooSlow
from ..torch_private.kernels.tuning import Choice, chosen_configurations
from .guarded_run import GuardedRun

NAMED = 3


class RunTooSlow(Exception):
    """A run that would take too long, and cannot be sampled."""


@dataclass
class RewriteObserver(CallObserver):
    """Sees only what two programs can be asked to agree on: values,
    and the tensors that both have.
    """

    shared: dict[int, str] = field(default_factory=dict)
    # The reference's results, for the candidate.
    expected: Mapping[str, object] = field(default_factory=dict)
    sampled: Sample = field(default_factory=Sample)

    def state(self) -> list[Slot]:
        held = {
            number: path
            for number, path in self.shared.items()
            if root(path) not in ("args", "kwargs")
        }
        return [Slot(path, self.call.leaves[number], None) for number, path in held.items()]

    def results(self, out: object) -> list[Slot]:
        slots = [
            slot
            for slot in super().results(out)
            if slot.value is not None and not isinstance(slot.value, Label)
        ]
        has_other_containers = {slot.path for slot in slots} != set(self.expected)
        if has_other_containers and len(slots) == len(self.expected):
            slots = [replace(slot, path=path) for slot, path in zip(slots, self.expected)]
        slots = [
            replace(slot, value=in_form_of(self.expected.get(slot.path), slot.value))
            for slot in slots
        ]
        return (
            [replace(slot, value=self.completed(slot)) for slot in slots]
            if self.sampled.written
            else slots
        )

    def completed(self, slot: Slot) -> object:
        """Returns the results with the reference's values in the elements that no sampled program
        has written.
        """
        expected = self.expected.get(slot.path)
        if not isinstance(slot.value, torch.Tensor) or not isinstance(expected, torch.Tensor):
            raise CannotSample
        written = self.sampled.written_elements(slot.value)
        has_same_form = (slot.value.shape, slot.value.dtype) == (expected.shape, expected.dtype)
        return torch.where(written, slot.value, expected) if has_same_form else slot.value


def in_form_of(expected: object, value: object) -> object:
    if not isinstance(expected, torch.Tensor):
        return value
    if isinstance(value, torch.Tensor):
        return value.to(expected.device)
    # As NumPy reduces to.
    is_its_number = isinstance(value, float if expected.is_floating_point() else int)
    return expected.new_tensor(value) if is_its_number else value


@dataclass(eq=False)
class RewriteCase(CallCase):
    """`paths` has only the tensors that both programs have."""

    unshared_gradients: Sequence[str] = ()

    def observer(
        self, call: CallObjects, wanted: Collection[Key] | None, mode: DispatchMode | None = None
    ) -> RewriteObserver:
        return RewriteObserver(call, self.subject, wanted, steps_seen_by(mode), shared=self.paths)

    def observe_copy(
        self,
        wanted: Collection[Key] | None,
        mode: DispatchMode | None,
        wide: bool,
        measures_inputs: bool,
    ) -> Observation:
        seen = super().observe_copy(wanted, mode, wide, measures_inputs)
        seen.unobserved.update(
            {(0, path): "the candidate has no such tensor" for path in self.unshared_gradients}
        )
        return replace(
            seen, aliases={}, strides={}, traits=seen.traits if self.seeded_backward else {}
        )


@dataclass(eq=False)
class RewriteAsReference(RewriteCase):
    expected: Mapping[str, object] = field(default_factory=dict)
    choice: Choice = field(default_factory=Choice)
    sampled: Sample = field(default_factory=Sample)
    # Where nobody has asked for gradients, the paths of the inputs that were made to require one.
    implied: Collection[str] | None = None

    def observer(
        self, call: CallObjects, wanted: Collection[Key] | None, mode: DispatchMode | None = None
    ) -> RewriteObserver:
        return replace(
            super().observer(call, wanted, mode), expected=self.expected, sampled=self.sampled
        )

    def observe_copy(
        self,
        wanted: Collection[Key] | None,
        mode: DispatchMode | None,
        wide: bool,
        measures_inputs: bool,
    ) -> Observation:
        self.sampled.is_allowed &= not self.seeded_backward
        with chosen_configurations(self.choice), sampled_kernels(self.sampled):
            return super().observe_copy(wanted, mode, wide, measures_inputs)

    def run_seeded_backward(
        self, observer: CallObserver, reached: list[Slot], mode: DispatchMode | None
    ) -> None:
        """A tensor that its backward pass is handed, and that the user wants trained, has to get a
        gradient.
        """
        nodes = torch_private.backward_nodes([slot.value for slot in tensor_slots(reached)])
        handed = {id(getattr(node, "variable", None)) for node in nodes}
        super().run_seeded_backward(observer, reached, mode)
        for number, path in self.paths.items() if self.implied is not None else ():
            is_owed = id(observer.call.leaves[number]) in handed and path not in (
                self.implied or ()
            )
            if not is_owed and observer.seen.values.get((0, f"{path}.grad"), ...) is None:
                observer.seen.left_out.add((0, f"{path}.grad"))

    def replay(self, wanted: Collection[Key], mode: Replay) -> Observation:
        with checked_kernels(), noisy_kernels(mode.noise):
            return super().replay(wanted, mode)

    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation:
        return Observation()

    def uses_numpy(self) -> bool:
        return False  # Nothing is allowed for what replays cannot enter.


class RewriteCandidate(Candidate[RewriteCase]):
    is_rewrite = True

    def __init__(self, own: RewriteAsReference, replays_it: bool) -> None:
        self.own = own
        self.replays_it = replays_it
        self.in_place: Collection[str] = ()  # The paths of the inputs that it may overwrite.
        # The inputs of a second call are written over the first's, on both sides.
        self.is_called_again = False
        # The elements of gradients that may have any finite value.
        self.kinks: Mapping[Key, torch.Tensor] = {}
        self.has_failed_operator = False
        self.without_gradient: list[str] = []

    def with_choice(self, choice: Choice) -> RewriteCandidate:
        other = copy.copy(self)
        other.own = replace(self.own, choice=choice, sampled=Sample())
        return other

    def prepare(self, case: RewriteCase) -> None:
        first = case.first
        self.own.expected = {
            key[1]: first.values[key] for key, role in first.roles.items() if role == "output"
        }

    def guarded(self, case: RewriteCase) -> Observation:
        run = GuardedRun(replace(self.own, side=Side.COMPILED))
        try:
            seen = run.observe()
        except TooSlow as limit:
            raise RunTooSlow(str(limit)) from None
        finally:
            self.has_failed_operator = run.has_failed_operator
        changes_more = any(
            role != "output" for role in (*seen.roles.values(), *case.first.roles.values())
        )
        if self.own.sampled.written and changes_more:
            raise CannotSample
        return seen

    def run(self, case: RewriteCase) -> Observation:
        try:
            seen = self.guarded(case)
        except CannotSample:
            self.own.sampled = Sample(is_allowed=False)
            seen = self.guarded(case)
        self.without_gradient = [
            key[1] for key in sorted(seen.left_out) if case.first.values.get(key) is not None
        ]
        for key, elements in self.kinks.items():
            if (
                isinstance(own := seen.values.get(key), torch.Tensor)
                and own.shape == elements.shape
            ):
                seen.values[key] = torch.where(
                    elements & own.isfinite(), case.first.values[key], own
                )
        in_reference_too = () if self.is_called_again else case.first.values
        seen.left_out.update(
            (0, path) for path in self.in_place if (0, path) not in in_reference_too
        )
        return seen

    def limitations(self) -> Iterator[Limitation]:
        sample = self.own.sampled
        if sample.written:
            programs = f"{len(sample.programs):,} of the {sample.total:,} programs of its grid"
            yield Limitation(
                "size", f"The kernel was run at full size, but for lack of time only in {programs}."
            )
        if self.kinks:
            elements = count(sum(int(one.sum()) for one in self.kinks.values()), "element")
            yield Limitation(
                "gradients",
                f"In {elements} the gradient is at a kink or a tie, and was not compared.",
            )
        if self.without_gradient:
            yield Limitation(
                "gradients",
                f"The candidate does not give {listing(self.without_gradient[:NAMED])}.",
            )

    def evidence(self, failure: Failure | None) -> Evidence:
        """TORCH_CHECK raises RuntimeError, as do the operators of torch that a
        candidate misuses.
        """
        is_own_check = (
            failure is not None and failure.type == "RuntimeError" and not self.has_failed_operator
        )
        rewrite = Rewrite(raised_itself=is_own_check or None)
        return Evidence(proof=Proof(), rewrite=rewrite).limited_by(*self.limitations())

    def as_case(self, seen: Observation) -> RewriteAsReference | None:
        self.own.first = replace(seen, ran_kernels=False)
        return self.own if self.replays_it else None


def shared_tensors(reference: CallCase, candidate: Snapshot) -> dict[int, int]:
    """The number of each of the reference's tensors that the candidate has too, or has equal and of
    the same name.
    """
    others = candidate.original.leaves
    by_identity = {id(tensor): number for number, tensor in others.items()}
    by_name = {
        path: number
        for number, path in candidate.paths().items()
        if not re.fullmatch(r"tensor\d+", path)
    }
    twins = {}
    for number, tensor in reference.snapshot.original.leaves.items():
        twin = by_identity.get(id(tensor), by_name.get(reference.paths[number]))
        if twin is not None and (
            others[twin] is tensor or bitwise_equal(others[twin].detach(), tensor.detach())
        ):
            twins[number] = twin
    return twins


def against_rewrite(
    case: CallCase, rewrite: object, replays_it: bool = True
) -> tuple[RewriteCase, RewriteCandidate]:
    """The two sides for setting another program against this call."""
    original = case.snapshot.original
    snapshot = Snapshot(rewrite, original.args, original.kwargs, keeps_compiled=True)
    twins = shared_tensors(case, snapshot)
    unshared = [
        number
        for number in case.snapshot.requiring_grad
        if number not in twins and case.seeded_backward
    ]
    reference = RewriteCase(
        case.subject,
        case.snapshot,
        case.modes,
        case.random,
        paths={number: case.paths[number] for number in twins},
        seeded_backward=case.seeded_backward,
        earlier_calls=case.earlier_calls,
        unshared_gradients=[f"{case.paths[number]}.grad" for number in unshared],
    )
    own = RewriteAsReference(
        case.subject,
        snapshot,
        case.modes,
        case.random,
        paths={twin: case.paths[number] for number, twin in twins.items()},
        seeded_backward=case.seeded_backward,
        earlier_calls=case.earlier_calls,
    )
    return reference, RewriteCandidate(own, replays_it)
