"""How far a difference that is no fault can be trusted to be rounding."""

import enum

from .. import policy
from ..evidence import Bounds, Differences, Output


class Doubt(enum.IntEnum):
    """Any doubt is reason to look again in float64."""

    NONE = 0
    SLIGHT = 1
    UNLESS_WIDE_AGREES = 2
    BEYOND_HELP = 3


def doubt(output: Output) -> Doubt:
    if output.uncompared:
        return Doubt.UNLESS_WIDE_AGREES
    bounds = output.bounds
    if bounds is None or bounds.resolution is None or output.differences is None:
        return Doubt.NONE
    # Zeros and either sign are right for a result that vanishes.
    if bounds.resolution > policy.MAX_USEFUL_RESOLUTION and not bounds.vanishes:
        return Doubt.BEYOND_HELP
    if not bounds.replayed:
        return doubt_without_replays(bounds, output.differences)
    if bounds.resolution > policy.MAX_TRUSTED_RESOLUTION:
        return Doubt.UNLESS_WIDE_AGREES
    return Doubt.SLIGHT if bounds.suspect else Doubt.NONE


def doubt_without_replays(bounds: Bounds, differences: Differences) -> Doubt:
    """Only being as near to float64 as eager speaks for a suspect result, and nothing for an
    element that jumped.
    """
    has_jumped = (differences.max_abs or 0) > policy.MAX_USEFUL_RESOLUTION * (
        differences.magnitude or 0
    )
    if has_jumped or (bounds.suspect and not is_as_accurate_as_eager(differences)):
        return Doubt.BEYOND_HELP
    return Doubt.UNLESS_WIDE_AGREES


def is_as_accurate_as_eager(differences: Differences) -> bool:
    if differences.eager_error is None:
        return False
    return (differences.compiled_error or 0) <= policy.EQUAL_ERROR_FACTOR * differences.eager_error
