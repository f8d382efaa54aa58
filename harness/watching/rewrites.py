"""A candidate that is another program: a kernel, a fused rewrite, a package, another runtime.

It is only ever given the dtypes of the call, since a kernel may take any memory for its own type.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..core.evidence import Evidence, Failure, Proof, Rewrite
from ..numerics.facts import ProgramFacts
from ..numerics.observe import Key, Observation, root
from ..numerics.tensors import bitwise_equal
from ..numerics.walk import Label, Slot
from ..subjects.candidate import Candidate
from ..subjects.case import steps_seen_by
from ..torch_private import DispatchMode
from .aside import Side
from .call_case import CallCase
from .call_observer import CallObserver
from .guarded_run import run_guarded
from .snapshot import CallObjects, Snapshot


@dataclass
class RewriteObserver(CallObserver):
    """Sees only what two programs can be asked to agree on: values, and the tensors that both have."""

    shared: dict[int, str] = field(default_factory=dict)
    expected: Mapping[str, object] = field(default_factory=dict)  # The reference's results, for the candidate.

    def state(self) -> list[Slot]:
        held = {number: path for number, path in self.shared.items() if root(path) not in ("args", "kwargs")}
        return [Slot(path, self.call.leaves[number], None) for number, path in held.items()]

    def results(self, out: object) -> list[Slot]:
        slots = [slot for slot in super().results(out) if slot.value is not None and not isinstance(slot.value, Label)]
        has_other_containers = {slot.path for slot in slots} != set(self.expected)
        if has_other_containers and len(slots) == len(self.expected):
            slots = [replace(slot, path=path) for slot, path in zip(slots, self.expected)]
        return [replace(slot, value=in_form_of(self.expected.get(slot.path), slot.value)) for slot in slots]


def in_form_of(expected: object, value: object) -> object:
    if not isinstance(expected, torch.Tensor):
        return value
    if isinstance(value, torch.Tensor):
        return value.to(expected.device)
    is_its_number = isinstance(value, float if expected.is_floating_point() else int)  # As NumPy reduces to.
    return expected.new_tensor(value) if is_its_number else value


@dataclass(eq=False)
class RewriteCase(CallCase):
    """`paths` has only the tensors that both programs have."""

    expected: Mapping[str, object] = field(default_factory=dict)
    unshared_gradients: Sequence[str] = ()

    def observer(
        self, call: CallObjects, wanted: Collection[Key] | None, mode: DispatchMode | None = None
    ) -> CallObserver:
        step_of = steps_seen_by(mode)
        return RewriteObserver(call, self.subject, wanted, step_of, shared=self.paths, expected=self.expected)

    def observe_copy(
        self, wanted: Collection[Key] | None, mode: DispatchMode | None, wide: bool, measures_inputs: bool
    ) -> Observation:
        seen = super().observe_copy(wanted, mode, wide, measures_inputs)
        seen.unobserved.update({(0, path): "the candidate has no such tensor" for path in self.unshared_gradients})
        return replace(seen, aliases={}, strides={}, traits=seen.traits if self.seeded_backward else {})


class RewriteAsReference(RewriteCase):
    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation:
        return Observation()

    def uses_numpy(self) -> bool:
        return False  # Nothing is allowed for what replays cannot enter.


class RewriteCandidate(Candidate[RewriteCase]):
    is_rewrite = True

    def __init__(self, own: RewriteAsReference, replays_it: bool) -> None:
        self.own = own
        self.replays_it = replays_it

    def prepare(self, case: RewriteCase) -> None:
        first = case.first
        self.own.expected = {key[1]: first.values[key] for key, role in first.roles.items() if role == "output"}

    def run(self, case: RewriteCase) -> Observation:
        return run_guarded(replace(self.own, side=Side.COMPILED))

    def evidence(self, failure: Failure | None) -> Evidence:
        return Evidence(proof=Proof(), rewrite=Rewrite())

    def as_case(self, seen: Observation) -> RewriteAsReference | None:
        self.own.first = replace(seen, ran_kernels=False)
        return self.own if self.replays_it else None


def shared_tensors(reference: CallCase, candidate: Snapshot) -> dict[int, int]:
    """The number of each of the reference's tensors that the candidate has too, or has equal and of the same name."""
    others = candidate.original.leaves
    by_identity = {id(tensor): number for number, tensor in others.items()}
    by_name = {path: number for number, path in candidate.paths().items() if not re.fullmatch(r"tensor\d+", path)}
    twins = {}
    for number, tensor in reference.snapshot.original.leaves.items():
        twin = by_identity.get(id(tensor), by_name.get(reference.paths[number]))
        if twin is not None and (others[twin] is tensor or bitwise_equal(others[twin].detach(), tensor.detach())):
            twins[number] = twin
    return twins


def against_rewrite(case: CallCase, rewrite: object, replays_it: bool = True) -> tuple[RewriteCase, RewriteCandidate]:
    """The two sides for setting another program against this call."""
    original = case.snapshot.original
    snapshot = Snapshot(rewrite, original.args, original.kwargs, keeps_compiled=True)
    twins = shared_tensors(case, snapshot)
    unshared = [number for number in case.snapshot.requiring_grad if number not in twins and case.seeded_backward]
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
