"""Whether a candidate that is another program is wrong, or only a less accurate algorithm for the
same thing.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from ...core import policy
from ...core.evidence import Comparison, Evidence, Output, Rewrite
from ...core.judge.doubt import Doubt, doubt
from ..numerics.compare import CompareOptions, compare
from ..numerics.envelope import real_dtype
from ..numerics.noise import unit_roundoff
from ..numerics.observe import Observation, unsteady_keys
from ..sides.candidate import Candidate
from ..sides.case import C, Case


def with_accuracy(
    evidence: Evidence, case: C, candidate: Candidate[C], results: Observation
) -> Evidence:
    compared = evidence.compared
    assert compared
    accuracies = [accuracy_of(fault, case.first) for fault in evidence.faults]
    if None in accuracies:
        return evidence
    least_accurate = max(filter(None, accuracies), key=lambda accuracy: accuracy.factor)
    least_accurate = replace(
        least_accurate, has_implied_gradients=candidate.has_implied_gradients or None
    )
    # Interpreted kernels are slow to repeat, and beyond both limits the replays could change only
    # the wording.
    has_lost_digits = any(map(is_beyond_tolerating, evidence.faults))
    is_far_off = (
        results.ran_kernels
        and has_lost_digits
        and least_accurate.factor > policy.LESS_ACCURATE_FACTOR
    )
    # Its error grows with the length of the sum, however small it is on this input.
    has_narrow_accumulator = (
        max(results.kernel_sums.values(), default=0) >= policy.FEWEST_ACCUMULATED
    )
    if is_far_off or has_narrow_accumulator:
        return replace(evidence, rewrite=least_accurate)
    reversed_case = candidate.as_case(results)
    own = explained_by_own_rounding(reversed_case, case, evidence.faults) if reversed_case else None
    if own is None:
        return replace(evidence, rewrite=least_accurate)
    if any(doubt(output) > Doubt.SLIGHT for output in own.outputs):
        return replace(evidence, rewrite=replace(least_accurate, may_be_own_rounding=True))
    coarsest = max(compared.comparison.coarsest or 0, own.coarsest or 0)
    compared = replace(compared, comparison=replace(compared.comparison, coarsest=coarsest))
    return replace(evidence, result=compared, rewrite=replace(least_accurate, own_rounding=True))


def is_beyond_tolerating(fault: Output) -> bool:
    assert fault.differences
    if fault.role == "gradient":
        error = fault.differences.compiled_error or 0
        return error > policy.MAX_USEFUL_RESOLUTION * (fault.differences.magnitude or 0)
    return (fault.bounds.size or 1 if fault.bounds else 1) > policy.TOLERABLE_ON_VARIANTS


def accuracy_of(fault: Output, reference: Observation) -> Rewrite | None:
    """None for a fault that is no matter of accuracy."""
    differences = fault.differences
    dtype = real_dtype(reference.values.get((fault.call, fault.path)))
    if not (
        differences
        and dtype
        and differences.alike_finite
        and differences.magnitude
        and differences.compiled_error
    ):
        return None
    one_rounding = policy.LEAST_ROUNDING_ERROR * unit_roundoff(dtype) * differences.magnitude
    references_error = differences.eager_error or 0
    factor = differences.compiled_error / max(references_error, one_rounding)
    return Rewrite(path=fault.path, factor=factor, exact=references_error < one_rounding)


def with_exact_results(own: Observation, reference: Case, faults: list[Output]) -> Observation:
    """The candidate's results, with float64's in the elements of its faults where the two sides
    differ.
    """
    keys = [(fault.call, fault.path) for fault in faults]
    wide = reference.reference(keys, None).values
    values = dict(own.values)
    for key in keys:
        if isinstance(found := own.values[key], torch.Tensor):
            values[key] = torch.where(
                found == reference.first.values[key], found, wide[key].to(found.dtype)
            )
        else:
            values[key] = wide[key]
    return replace(own, values=values)


def explained_by_own_rounding(
    candidate: Case, reference: Case, faults: list[Output]
) -> Comparison | None:
    """The comparison of float64 with the candidate, if it passes.

    Replays reach torch's own operators and interpreted kernels.
    """
    try:
        # The second run has nothing compiled, as replays have.
        if unsteady_keys(candidate.first, candidate.again):
            return None
        exact = with_exact_results(candidate.first, reference, faults)
        comparison = compare(candidate, exact, CompareOptions(listed=None, for_report=False))
    except Exception:
        return None
    is_open = any(output.bounds and output.bounds.open for output in comparison.outputs)
    return None if comparison.faulty_outputs or is_open else comparison
