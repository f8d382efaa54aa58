"""Passing differences in the last digits with one run in float64, and no replay.

It only ever passes, and asks more than the replays would: every element is within a few ulp of
eager's, eager itself rounds there, and the result as a whole is about as accurate as eager's.
Whatever it does not pass goes to the replays.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from ...core import policy
from ...core.evidence import Bounds
from ...core.failures import trouble
from .blocks import blocks
from .envelope import Whole, rounding_bias, unequal
from .facts import ProgramFacts
from .noise import spacing
from .observe import Key
from .pairing import Findings, Pairing
from .resolution import last_digits
from .screening import Sums
from .tensors import FLOATS


def most_ulps(dtype: torch.dtype) -> int:
    return policy.LAST_DIGIT_ULPS_IN_FLOAT32 if dtype == torch.float32 else policy.LAST_DIGIT_ULPS


def ulp_at(values: torch.Tensor) -> torch.Tensor:
    return spacing(values.float().nan_to_num(0.0, 0.0, 0.0), values.dtype)


def is_within_last_digits(
    eager: object, compiled: object, reference: torch.Tensor | None = None
) -> bool:
    """With a reference, an element that eager gets exactly right may be only one ulp off."""
    if not isinstance(eager, torch.Tensor) or not isinstance(compiled, torch.Tensor):
        return False
    if (eager.shape, eager.dtype) != (compiled.shape, compiled.dtype) or eager.dtype not in FLOATS[
        :3
    ]:
        return False
    differs_in_value = False  # And not only in the sign of zero.
    for own, other, exact in blocks(eager, compiled, reference):
        differs = unequal(own, other)
        ulps = (other.float() - own).abs_().div_(ulp_at(own))
        is_near = ulps <= most_ulps(own.dtype)
        if exact is not None:
            is_near &= (own != exact) | (ulps <= policy.LAST_DIGIT_ULPS)
        if (differs & ~is_near).any():
            return False
        differs_in_value = differs_in_value or bool(differs.any())
    return differs_in_value


def rms_limit(whole: Whole, dtype: torch.dtype) -> float:
    margin = policy.WIDE_MARGIN if dtype == torch.float32 else 1.0
    return policy.RMS_LIMIT * margin * whole.eager.from_reference


def is_as_accurate_as_eager(whole: Whole, dtype: torch.dtype) -> bool:
    eager = whole.eager
    compiled = whole.compiled
    scale = min(abs(compiled.scale), abs(compiled.scale - eager.scale))
    offset = min(abs(compiled.offset), abs(compiled.offset - eager.offset))
    is_unbiased = scale <= rounding_bias(dtype) and offset <= rounding_bias(dtype) * whole.mean_size
    return (
        is_unbiased
        and eager.from_reference > 0
        and compiled.from_reference <= rms_limit(whole, dtype)
    )


def bounds_in_last_digits(
    eager: torch.Tensor, compiled: torch.Tensor, reference: object, unit: float
) -> Bounds | None:
    if (
        not isinstance(reference, torch.Tensor)
        or reference.shape != eager.shape
        or reference.dtype != torch.float64
    ):
        return None
    if not is_within_last_digits(eager, compiled, reference):
        return None
    whole = Sums(eager, compiled, reference).whole
    if not is_as_accurate_as_eager(whole, eager.dtype):
        return None
    largest_ulp = max(float(ulp_at(block).max()) for (block,) in blocks(eager))
    bound = most_ulps(eager.dtype) * largest_ulp
    return Bounds(
        unexplained=0,
        open=0,
        bound=bound,
        typical_bound=min(
            bound, most_ulps(eager.dtype) * torch.finfo(eager.dtype).eps * whole.mean_size
        ),
        rms_bound=min(bound, rms_limit(whole, eager.dtype)),
        aggregate=None,
        resolution=2 * last_digits(unit),
    )


def check_last_digits(pairing: Pairing, wanted: Collection[Key]) -> Findings | None:
    """None unless it passes every result that differs.

    `wanted` are those to set against float64.
    """
    # Only a replay records the draws that a run in float64 would have to repeat.
    if pairing.eager.random or pairing.written_on_one_side:
        return None
    if not all(
        is_within_last_digits(pairing.expected[key], pairing.actual[key])
        for key in pairing.differing
    ):
        return None
    facts = ProgramFacts()
    try:
        findings = Findings(reference=pairing.side.reference(wanted, facts).values)
    except Exception as error:
        trouble(error)
        return None
    if not facts.rounds:
        return None
    unit = pairing.coarsest_roundoff()
    for key in pairing.differing:
        bounds = bounds_in_last_digits(
            pairing.expected[key], pairing.actual[key], findings.reference.get(key), unit
        )
        if bounds is None:
            return None
        findings.bounds[key] = bounds
    return findings
