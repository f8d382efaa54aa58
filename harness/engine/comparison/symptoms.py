"""Naming what a hand-written candidate does wrong, where its results or its run show that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from ...core import policy
from ...core.evidence import Evidence, Output
from ...core.reasons import noun
from ..numerics.noise import unit_roundoff
from ..numerics.observe import Observation, equal
from ..numerics.unwritten import is_unwritten


def with_symptoms(evidence: Evidence, reference: Observation, candidate: Observation) -> Evidence:
    """One for each fault at most, and each only once."""
    found = (next(symptoms_of(fault, reference, candidate), None) for fault in evidence.faults)
    symptoms = list(dict.fromkeys(filter(None, found)))[:2]
    assert evidence.compared
    return replace(evidence, result=replace(evidence.compared, symptoms=symptoms or None))


def symptoms_of(fault: Output, reference: Observation, candidate: Observation) -> Iterator[str]:
    key = (fault.call, fault.path)
    value = candidate.values.get(key)
    if not isinstance(value, torch.Tensor):
        return
    if fault.role == "input" and key not in reference.values:
        overwrites = (
            f"The candidate overwrites its input {fault.path}, which the reference leaves alone."
        )
        yield f"{overwrites} If it is meant to, declare that argument `in_place`."
    if (unwritten := is_unwritten(value)).any():
        amount = f"{int(unwritten.sum()):,} of the {value.numel():,} elements of the {noun(fault)}"
        first = unwritten.nonzero()[0].tolist()
        yield (
            f"The candidate leaves {amount} unwritten, from index {first} on, "
            "or computes them from unwritten memory."
        )
    if is_remembered(fault, reference, candidate):
        yield (
            f"The candidate remembers a result: it returns {fault.path} as a "
            "copy of the one before."
        )
    for dtype, terms in (*candidate.narrow_sums.items(), *candidate.kernel_sums.items()):
        if terms >= policy.FEWEST_ACCUMULATED and may_come_of_sum(
            fault, getattr(torch, dtype), terms
        ):
            yield (
                f"The candidate adds up in a {dtype} accumulator, "
                "which is rounded after every step."
            )


def is_remembered(fault: Output, reference: Observation, candidate: Observation) -> bool:
    """The results of two calls are out[0] and out[1]."""
    if not fault.path.startswith("out[1]"):
        return False
    second = (fault.call, fault.path)
    first = (fault.call, fault.path.replace("out[1]", "out[0]", 1))
    repeats = equal(candidate.values.get(first), candidate.values[second])
    return repeats and not equal(reference.values.get(first), reference.values.get(second))


def may_come_of_sum(fault: Output, dtype: torch.dtype, terms: int) -> bool:
    """Whether the error is an overflow, or no larger than the roundings of so many terms."""
    differences = fault.differences
    if differences is None:
        return False
    if differences.inf[1] > differences.inf[0]:
        return bool(dtype == torch.float16)
    limit = min(terms * unit_roundoff(dtype), policy.MAX_USEFUL_RESOLUTION) * (
        differences.magnitude or 0
    )
    return differences.alike_finite and (differences.rms_difference or math.inf) <= limit
