"""How far apart two runs' curves are, and how far rounding alone moves them."""

import itertools
import math
from collections.abc import Sequence
from typing import Optional

from . import policy
from .whole_runs import Curve


def distance(first: Optional[float], second: Optional[float]) -> float:
    if first is None or second is None:
        return 0.0 if first is second else math.inf
    return abs(first - second)


def distances(first: Curve, second: Curve) -> list[float]:
    return list(map(distance, first.figures, second.figures))


def early_distance(first: Curve, second: Curve) -> float:
    """Later on, training has magnified whatever there was."""
    return max(distances(first, second)[: 2 * policy.BAND_STEPS], default=0.0)


def band_of(curves: Sequence[Curve]) -> list[float]:
    """Takes runs that differ only by rounding. It ends where fewer than two have a figure."""
    widths = []
    for figures in itertools.zip_longest(*(curve.figures for curve in curves)):
        known = [figure for figure in figures if figure is not None]
        if len(known) < 2:
            break
        widths.append(max(known) - min(known))
    return list(itertools.accumulate(widths, max))


def first_difference(first: Curve, second: Curve) -> Optional[int]:
    return next((index for index, gap in enumerate(distances(first, second)) if gap), None)


def part_by_rounding(first: Curve, second: Curve, band: Sequence[float]) -> Optional[bool]:
    """Says whether the first figures that differ are as near as rounding leaves them.

    None: there is no band.
    """
    index = first_difference(first, second)
    if index is None:
        return True
    if not band:
        return None
    width = band[min(index + policy.BAND_STEPS, len(band) - 1)]
    last_digits = policy.BAND_ROUNDOFFS * first.roundoff * abs(first.figures[index] or 0.0)
    return distances(first, second)[index] <= policy.BAND_FACTOR * width + last_digits


def generated_tokens(
    tokens: Sequence[Optional[str]], choices: Sequence[Optional[str]]
) -> list[str]:
    """Takes each call's, as in `RunEvent`.

    A token is seen when it is fed back. The last is not, so it is known only where the script has
    always taken the likeliest.
    """
    fed = [(token, choice) for token, choice in zip(tokens[1:], choices) if token]
    is_greedy = bool(fed) and all(token == choice for token, choice in fed)
    found = []
    for token, choice, following in zip(tokens, choices, [*tokens[1:], None]):
        if following:
            found.append(following)
        elif token and choice and is_greedy:
            found.append(choice)
    return found
