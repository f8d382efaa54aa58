"""How small an error a check would have caught, and how large a fault is, both against the result's
own scale.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ...core import policy
from ...core.evidence import Bounds
from .envelope import Assessment, Envelope, finite_gap, rms, unequal

LARGEST_STATED = 1e6  # JSON has no infinity.


def last_digits(unit: float) -> float:
    """The relative distance within which two results are the same to anyone: an ulp in 16 bits,
    1.5e-5 otherwise.
    """
    return 2 * unit if unit > policy.NARROW_ROUNDOFF else policy.LAST_DIGITS_OF_WIDE_TYPES


def ordinary(envelope: Envelope) -> torch.Tensor:
    """Neither open, nor infinite, nor a mask of finfo.min,
    any of which would outweigh the others.
    """
    limit = torch.finfo(envelope.dtype).max if envelope.dtype else math.inf
    return ~envelope.open & (envelope.eager.abs() < limit)


def vanishes(envelope: Envelope) -> bool:
    if envelope.reference is None or envelope.dtype is None:
        return False
    if envelope.places is not None:
        return envelope.whole.reference_size < policy.VANISHING_SHARE * envelope.whole.size
    keep = ordinary(envelope)
    return rms(envelope.reference[keep]) < policy.VANISHING_SHARE * rms(envelope.eager[keep])


def is_lost_beside_program(bounds: Bounds, scale: float) -> bool:
    """As the running mean of normalised values is.

    Earlier rounding errors keep it from vanishing in float64.
    """
    is_lost = (bounds.resolution or 0) > policy.MAX_USEFUL_RESOLUTION
    return (
        is_lost
        and bounds.bound is not None
        and bounds.bound <= policy.LAST_DIGITS_OF_WIDE_TYPES * scale
    )


def fault_size(envelope: Envelope, assessment: Assessment) -> float:
    wrong = assessment.unexplained if assessment.unexplained.any() else ordinary(envelope)
    typical = (
        rms(envelope.eager[ordinary(envelope)].double())
        if envelope.places is None
        else envelope.whole.size
    )
    scale = envelope.eager[wrong].double().abs().clamp(min=typical)
    size = float((assessment.distance[wrong] / scale).nan_to_num(1.0, 1.0).max().clamp(max=1.0))
    return size if envelope.dtype else max(size, policy.SMALLEST_INTEGER_FAULT)


def of_integers(envelope: Envelope) -> float:
    """An integer that cannot flip is checked exactly, so what could hide is what did flip."""
    keep = ~envelope.open
    distances = []
    compiled = envelope.compiled[keep]
    for other in (side[keep] for side in (envelope.eager, envelope.reference) if side is not None):
        size = rms(other.double())
        distances += [
            float((compiled != other).double().mean()),
            rms(finite_gap(compiled, other)) / size if size else 1,
        ]
    # One near tie may be the whole of a small result. If a replay flipped it just so, zeros would
    # not have passed.
    seen = len(compiled) < policy.FEW_INTEGERS and bool(
        (envelope.matched | (envelope.compiled == envelope.eager))[keep].all()
    )
    return min(*distances, policy.MAX_USEFUL_RESOLUTION if seen else 1.0)


@dataclass(frozen=True)
class Sizes:
    """RMS figures over the elements that are ordinary numbers on both sides."""

    eager: float
    reference: float
    bound: float
    apart: float  # Compiled's distance from eager or from float64, whichever is less.
    # Compiled's NaN or Inf may be excused, but then nothing is known of that element.
    unknown_share: float


def sizes_of(envelope: Envelope, assessment: Assessment) -> Sizes:
    compiled = envelope.compiled
    reference = envelope.eager if envelope.reference is None else envelope.reference
    # Where it overflowed.
    eager = torch.where(envelope.eager.isfinite(), envelope.eager, reference)
    assert envelope.dtype
    kept = ~envelope.open & (eager.abs() < torch.finfo(envelope.dtype).max) & compiled.isfinite()
    unknown = ~envelope.open & ~kept & unequal(compiled, eager) & (compiled != reference)
    unknown_share = float(unknown.double().mean())
    bound = envelope.over_whole(rms(assessment.bound[kept].nan_to_num(0.0, 1e300)))
    if envelope.places is not None:
        whole = envelope.whole
        apart = min(whole.compiled.from_eager, whole.compiled.from_reference)
        return Sizes(whole.size, whole.reference_size, bound, apart, unknown_share)
    eager = eager[kept]
    compiled = compiled[kept]
    reference = reference[kept].nan_to_num(0.0, 0.0, 0.0)
    apart = min(rms(compiled - eager), rms(compiled - reference))
    return Sizes(rms(eager), rms(reference), bound, apart, unknown_share)


def yardstick(sizes: Sizes, scale: float) -> float:
    """A result that is zero but for rounding, like the gradient of a bias before a normalisation,
    has no scale.
    """
    is_all_error = not sizes.eager or sizes.reference <= policy.VANISHING_SHARE * sizes.eager
    is_lost_in_rounding = sizes.eager <= sizes.bound <= policy.NEGLIGIBLE_BESIDE_PROGRAM * scale
    return max(sizes.eager, scale) if is_all_error or is_lost_in_rounding else sizes.eager


def resolution(
    envelope: Envelope, assessment: Assessment, unit: float, scale: float
) -> tuple[float | None, bool]:
    """Return it, and whether the result is suspect.

    `scale` is that of the program's inputs and other results.
    """
    if not (unequal(envelope.compiled, envelope.eager) & ~envelope.open).any():
        return None, False
    if envelope.dtype is None:
        return of_integers(envelope) if assessment.settled else 0.0, False
    sizes = sizes_of(envelope, assessment)
    size = yardstick(sizes, scale)
    if not size:
        return 1.0, True
    # An error whose RMS is beyond that of the bounds is beyond the bound of some element.
    least_caught = min(
        sizes.bound / size, (assessment.rms_bound or math.inf) / size, assessment.scale_bound
    )
    if not assessment.settled:
        return min(least_caught, LARGEST_STATED), False
    # A difference that has just been excused is one that an error could have made as well.
    distance = max(sizes.apart / size, sizes.unknown_share)
    if distance <= last_digits(unit):
        return min(max(least_caught, distance), 2 * last_digits(unit)), False
    return min(max(least_caught, distance), LARGEST_STATED), least_caught > last_digits(unit)
