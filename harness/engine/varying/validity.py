"""What a variant can be held against a candidate for.

Nobody chose its input, so it gets the benefit of the doubt.
"""

from __future__ import annotations

import torch

from ...core import policy
from ...core.evidence import Evidence, Output
from ...core.judge import judge
from ...core.judge.doubt import is_as_accurate_as_eager
from ...core.variants import Change
from ..numerics.envelope import numbers, real_dtype
from ..numerics.observe import Observation
from ..numerics.tensors import is_castable
from ..sides.case import Case
from .layouts import SHARED
from .values import NOT_FINITE, PATTERNS, Pattern

LARGE_SCALE = 10.0
EXTREME_SCALE = 1e9  # Or its inverse.
AGREEMENT = 0.01  # Of a result with float64's, relative to its largest element.


def is_ordinary(change: Change) -> bool:
    """The given input and those like it are the user's own, and all that the judge finds in them
    counts.
    """
    return change == Change() or change.is_like_given


def pattern_of(change: Change) -> Pattern:
    return PATTERNS[change.values or "fresh"]


def is_finite(seen: Observation) -> bool:
    tensors = [
        value
        for value in seen.values.values()
        if isinstance(value, torch.Tensor) and is_castable(value)
    ]
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


def may_overflow(change: Change) -> bool:
    """With inf in play, a result depends on the order of operations."""
    return (
        pattern_of(change).may_overflow
        or (change.scale or 0) >= LARGE_SCALE
        or change.dtype is not None
    )


def is_extreme(change: Change) -> bool:
    return not 1 / EXTREME_SCALE <= (change.scale or 1) <= EXTREME_SCALE


def agrees_with_float64(case: Case) -> bool:
    """Whether nothing has overflowed or underflowed on the way to the reference's results."""
    results = {
        key: value for key, value in case.first.values.items() if real_dtype(value) is not None
    }
    wide = case.reference(results, None).values
    for key, value in results.items():
        own = numbers(value)
        exact = numbers(wide[key])
        assert own is not None and exact is not None
        if own.numel() and not (own - exact).abs().max() <= AGREEMENT * exact.abs().max():
            return False
    return True


def has_one_gradient(change: Change) -> bool:
    """At a tie or a kink any of several gradients is right, and beside inf none is."""
    has_ties = pattern_of(change).repeats or change.layout in ("expanded", SHARED)
    return not (has_ties or change.values in NOT_FINITE or is_extreme(change))


def is_undefined_beside_nan(fault: Output) -> bool:
    """Neither NaN nor inf has a derivative, and of several NaN none is the largest."""
    return fault.differences is not None and (
        fault.role == "gradient" or fault.type.startswith("int")
    )


def is_as_accurate_as_reference(fault: Output) -> bool:
    """Against float64, both as a whole and in the element that is furthest off."""
    worst = fault.bounds.worst if fault.bounds else None
    if worst is None or worst.reference is None or fault.differences is None:
        return False
    exact = float(worst.reference)
    is_as_near = abs(float(worst.compiled) - exact) <= abs(float(worst.eager) - exact)
    return (
        is_as_near and fault.differences.alike_finite and is_as_accurate_as_eager(fault.differences)
    )


def is_only_one_sided(change: Change, fault: Output) -> bool:
    """Replays take rounding errors to be independent, but equal values all round alike.

    Any variant may lead to such values within a program, as a tiny input does beside a bias.
    """
    has_equal_values = change.layout == "expanded" or pattern_of(change).repeats
    bounds = fault.bounds
    if bounds is None:
        return False
    if not bounds.unexplained:
        return has_equal_values or (
            bounds.aggregate is not None and bounds.aggregate.test in ("scale", "offset")
        )
    # A result that is truly zero consists of those errors, so its elements show them too.
    worst = bounds.worst
    if not has_equal_values or not bounds.vanishes or worst is None:
        return False
    return abs(float(worst.compiled) - float(worst.eager)) <= policy.NOISE_TAIL * (worst.bound or 0)


def is_slight(change: Change, evidence: Evidence) -> bool:
    """A divergence that nobody would call a bug, and that must not end the search for one."""
    is_excused = all(
        is_as_accurate_as_reference(one) or is_only_one_sided(change, one)
        for one in evidence.faults
    )
    return is_excused or judge(evidence).severity == "negligible"


def has_more_nan(fault: Output) -> bool:
    return fault.differences is not None and fault.differences.nan[1] > fault.differences.nan[0]


def is_beyond_kernels_promise(change: Change, evidence: Evidence) -> bool:
    """A kernel that was written for one dtype may return that one, and any may round as its own
    arithmetic does.
    """
    rewrite = evidence.rewrite
    size = evidence.comparison.largest_fault if evidence.comparison else None
    if (
        rewrite
        and rewrite.own_rounding
        and not is_ordinary(change)
        and (size or 1) <= policy.TOLERABLE_ON_VARIANTS
    ):
        return True
    has_symptoms = evidence.compared is not None and bool(evidence.compared.symptoms)
    if change.is_empty and not has_symptoms and all(map(has_more_nan, evidence.faults)):
        return True  # What a softmax or a mean of nothing gives is a matter of convention.
    is_about_as_accurate = bool(
        rewrite and rewrite.path and rewrite.factor <= policy.LESS_ACCURATE_FACTOR
    )
    has_own_dtype = any(fault.kind == "dtype" for fault in evidence.faults)
    return change.dtype is not None and (is_about_as_accurate or has_own_dtype)
