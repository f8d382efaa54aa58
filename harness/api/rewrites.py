"""`check` of a candidate that is another program: a kernel, a fused rewrite, a package, another runtime.

It is only ever given the dtypes of the call, since a kernel may take any memory for its own type.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..core.evidence import Comparison, Evidence, GeneratorTest, Output, Proof, Rewrite, Stage
from ..core.judge import Doubt, doubt
from ..numerics.compare import Comparer
from ..numerics.envelope import real_dtype
from ..numerics.facts import ProgramFacts
from ..numerics.noise import unit_roundoff
from ..numerics.observe import Key, Observation, root, unsteady_keys
from ..numerics.precision import Precision
from ..numerics.tensors import bitwise_equal
from ..numerics.walk import Label, Slot
from ..subjects.draw_order import follow_from_another_order
from ..subjects.eager import steps_seen_by
from ..subjects.generator import follow_from_other_draws
from ..watching.call import CallObserver
from ..watching.snapshot import Call, Snapshot
from .sides import Check, Side

ONE_ROUNDING = 0.29  # Its RMS error at the head of a binade, where it is least, in unit roundoffs.


@dataclass
class RewriteObserver(CallObserver):
    """Sees only what two programs can be asked to agree on: values, and the tensors that both have."""

    shared: dict[int, str] = field(default_factory=dict)
    expected: Mapping[str, Any] = field(default_factory=dict)  # The reference's results, where this is the candidate.

    def state(self) -> list[Slot]:
        held = ((number, path) for number, path in self.shared.items() if root(path) not in ("args", "kwargs"))
        return [Slot(path, self.call.leaves[number], None) for number, path in held]

    def results(self, out: Any) -> list[Slot]:
        slots = [s for s in super().results(out) if s.value is not None and not isinstance(s.value, Label)]
        if len(slots) == len(self.expected) and {slot.path for slot in slots} != set(self.expected):
            slots = [replace(slot, path=path) for slot, path in zip(slots, self.expected)]
        for slot in slots:
            if isinstance(like := self.expected.get(slot.path), torch.Tensor):
                if isinstance(slot.value, torch.Tensor):
                    slot.value = slot.value.to(like.device)
                elif isinstance(slot.value, float if like.is_floating_point() else int):  # As NumPy reduces to.
                    slot.value = like.new_tensor(slot.value)
        return slots


class RewriteSide(Side):
    expected: Mapping[str, Any] = {}

    def observer(self, call: Call, wanted: Collection[Key] | None, mode: Any = None) -> CallObserver:
        return RewriteObserver(
            call, self.subject, wanted, steps_seen_by(mode), Observation(), self.paths, self.expected
        )

    def observe(self, wanted: Collection[Key] | None, mode: Any = None, wide: bool = False) -> Observation:
        seen = super().observe(wanted, mode, wide)
        return replace(seen, aliases={}, traits=seen.traits if self.backward else {})


class CandidateSide(RewriteSide):
    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation:
        return Observation()

    def uses_numpy(self) -> bool:
        return False  # Nothing is allowed for what replays cannot enter.


def shared_tensors(reference: Side, candidate: Side) -> dict[int, int]:
    """The candidate's tensors that are the reference's, or equal to them and of the same name."""
    own, other = reference.snapshot.original.leaves, candidate.snapshot.original.leaves
    same = {id(tensor): number for number, tensor in other.items()}
    named = {path: number for number, path in candidate.paths.items() if not re.fullmatch(r"tensor\d+", path)}
    found = {}
    for number, tensor in own.items():
        twin = same.get(id(tensor), named.get(reference.paths[number]))
        if twin is not None and (other[twin] is tensor or bitwise_equal(other[twin].detach(), tensor.detach())):
            found[number] = twin
    return found


def least_accurate(faults: list[Output], reference: Observation) -> Rewrite:
    measured = []
    for fault in faults:
        found, dtype = fault.differences, real_dtype(reference.values.get((fault.call, fault.path)))
        if not (found and dtype and found.alike_finite and found.magnitude and found.compiled_error):
            return Rewrite()
        rounding, own = ONE_ROUNDING * unit_roundoff(dtype) * found.magnitude, found.eager_error or 0
        measured.append(Rewrite(False, fault.path, found.compiled_error / max(own, rounding), own < rounding))
    return max(measured, key=lambda rewrite: rewrite.factor)


class RewriteCheck(Check):
    def __init__(
        self, program: Any, args: Any, kwargs: dict[str, Any], backward: bool, candidate: Any, replays_it: bool = True
    ) -> None:
        super().__init__(program, args, kwargs, backward)
        self.candidate, self.replays_it = candidate, replays_it

    def eager_side(self, snapshot: Snapshot) -> Side:
        side = RewriteSide(snapshot, self.modes, self.random, self.backward)
        copies = Snapshot(self.candidate, self.args, self.kwargs, keeps_compiled=True)
        self.other = CandidateSide(copies, self.modes, self.random, self.backward)
        shared = shared_tensors(side, self.other)
        lacking = (n for n, tensor in snapshot.original.leaves.items() if n not in shared and tensor.requires_grad)
        self.unshared = [f"{side.paths[number]}.grad" for number in lacking if self.backward]
        self.other.paths = {twin: side.paths[number] for number, twin in shared.items()}
        side.paths = {number: side.paths[number] for number in shared}
        return side

    def run_candidate(self, first: Observation) -> Observation:
        self.other.expected = {key[1]: first.values[key] for key, role in first.roles.items() if role == "output"}
        return self.other.changed(stage=Stage.COMPILED).plain()

    def failed(self, evidence: Evidence) -> Evidence:
        return replace(evidence, rewrite=Rewrite())

    def compare(self, first: Observation, other: Observation, evidence: Evidence) -> Evidence:
        assert evidence.eager
        found, precision = self.against_eager(first, other, len(first.values) + len(other.values))
        found = replace(found, unobserved=found.unobserved + self.unshared)
        ran = replace(evidence.eager, fallback_random=False)
        evidence = replace(evidence, eager=ran, proof=Proof(), comparison=found, rewrite=Rewrite())
        if not evidence.faults:
            return evidence
        other_numbers = first.random and follow_from_other_draws(evidence.faults, self.eager.sample, first, other)
        if other_numbers or follow_from_another_order(evidence.faults, self.eager, first, other):
            return replace(evidence, generator=GeneratorTest(0, None, other_draws=True))
        rewrite = least_accurate(evidence.faults, first)
        if rewrite.path and self.replays_it and (own := self.against_own_rounding(first, other, precision)):
            found = replace(found, coarsest=max(found.coarsest or 0, own.coarsest or 0))
            return replace(evidence, comparison=found, rewrite=replace(rewrite, own_rounding=True))
        return replace(evidence, rewrite=rewrite)

    def against_own_rounding(self, first: Observation, other: Observation, precision: Precision) -> Comparison | None:
        """The comparison the other way round, if it is a sharp pass. Replays reach only torch's own operators."""
        try:
            again = self.other.plain()  # With nothing compiled, as its replays are.
            if unsteady_keys(other, again):
                return None
            found = Comparer(self.other, (other, again), first, precision).run(len(other.values))
        except Exception:
            return None
        blunt = any(doubt(output) > Doubt.SLIGHT or (output.bounds and output.bounds.open) for output in found.outputs)
        return None if found.faulty_outputs or blunt else found
