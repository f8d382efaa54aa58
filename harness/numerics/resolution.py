"""How sharp a check was, and how large a fault is. Both are measured against the result's own scale."""

from __future__ import annotations

import math

import torch

from ..core import policy
from .envelope import Assessment, Envelope, finite_gap, rms, unequal


def last_digits(unit: float) -> float:
    """The relative distance within which two results are the same to anyone: an ulp in 16 bits, 1.5e-5 otherwise."""
    return 2 * unit if unit > policy.NARROW_ROUNDOFF else policy.LAST_DIGITS_OF_WIDE_TYPES


def ordinary(envelope: Envelope) -> torch.Tensor:
    """Neither open, nor infinite, nor a mask of finfo.min, any of which would swamp the others."""
    limit = torch.finfo(envelope.dtype).max if envelope.dtype else math.inf
    return ~envelope.open & (envelope.eager.abs() < limit)


def vanishes(envelope: Envelope) -> bool:
    if envelope.reference is None or envelope.dtype is None:
        return False
    if envelope.places is not None:
        return envelope.whole.reference_size < policy.VANISHING_SHARE * envelope.whole.size
    keep = ordinary(envelope)
    return rms(envelope.reference[keep]) < policy.VANISHING_SHARE * rms(envelope.eager[keep])


def fault_size(envelope: Envelope, assessment: Assessment) -> float:
    wrong = assessment.unexplained if assessment.unexplained.any() else ordinary(envelope)
    typical = rms(envelope.eager[ordinary(envelope)].double()) if envelope.places is None else envelope.whole.size
    scale = envelope.eager[wrong].double().abs().clamp(min=typical)
    size = float((assessment.distance[wrong] / scale).nan_to_num(1.0, 1.0).max().clamp(max=1.0))
    return size if envelope.dtype else max(size, policy.SMALLEST_INTEGER_FAULT)


def of_integers(envelope: Envelope) -> float:
    """An integer that cannot flip is checked exactly, so what could hide is what did flip."""
    keep, distances = ~envelope.open, []
    compiled = envelope.compiled[keep]
    for other in (side[keep] for side in (envelope.eager, envelope.reference) if side is not None):
        size = rms(other.double())
        distances += [
            float((compiled != other).double().mean()),
            rms(finite_gap(compiled, other)) / size if size else 1,
        ]
    # One near tie may be the whole of a small result. If a replay flipped it just so, zeros would not have passed.
    seen = len(compiled) < policy.FEW_INTEGERS and bool(
        (envelope.matched | (envelope.compiled == envelope.eager))[keep].all()
    )
    return min(*distances, policy.MAX_USEFUL_RESOLUTION if seen else 1.0)


def resolution(envelope: Envelope, assessment: Assessment, unit: float, scale: float) -> tuple[float | None, bool]:
    """Return it, and whether the result is suspect. `scale` is that of the program's inputs and other results."""
    if not (unequal(envelope.compiled, envelope.eager) & ~envelope.open).any():
        return None, False
    if envelope.dtype is None:
        return of_integers(envelope) if assessment.settled else 0.0, False
    eager, reference = envelope.eager, envelope.eager if envelope.reference is None else envelope.reference
    eager = torch.where(eager.isfinite(), eager, reference)  # Where it overflowed.
    keep = ~envelope.open & (eager.abs() < torch.finfo(envelope.dtype).max) & envelope.compiled.isfinite()
    # Compiled's NaN or Inf may be excused, but then nothing is known of that element.
    unknown = (
        (~envelope.open & ~keep & unequal(envelope.compiled, eager) & (envelope.compiled != reference)).double().mean()
    )
    eager, reference, compiled = eager[keep], reference[keep].nan_to_num(0.0, 0.0, 0.0), envelope.compiled[keep]
    reach = envelope.over_whole(rms(assessment.bound[keep].nan_to_num(0.0, 1e300)))
    if envelope.places is None:
        size, exact_size, apart = rms(eager), rms(reference), min(rms(compiled - eager), rms(compiled - reference))
    else:
        whole = envelope.whole
        size, exact_size = whole.size, whole.reference_size
        apart = min(whole.compiled.from_eager, whole.compiled.from_reference)
    # A result that is zero but for rounding, like the gradient of a bias before a normalisation, has no scale itself.
    if (
        exact_size <= policy.VANISHING_SHARE * size
        or not size
        or size <= reach <= policy.NEGLIGIBLE_BESIDE_PROGRAM * scale
    ):
        size = max(size, scale)
    if not size:
        return 1.0, True
    # An error whose RMS is beyond that of the bounds is beyond the bound of some element.
    sharp = min(min(reach, assessment.rms_bound or math.inf) / size, assessment.scale_bound)
    if not assessment.settled:
        return min(sharp, 1e6), False
    # A difference that has just been excused is one that an error could have made as well.
    distance = max(apart / size, float(unknown))
    if distance <= last_digits(unit):
        return min(max(sharp, distance), 2 * last_digits(unit)), False
    return min(max(sharp, distance), 1e6), sharp > last_digits(unit)
