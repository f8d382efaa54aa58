"""A training run's loss on both sides, and the band that rounding alone gives it."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace

import torch

from ...core import policy
from ...core.evidence import Losses
from ...core.failures import trouble
from ..numerics.envelope import numbers, real_dtype
from ..numerics.measure import figure
from ..numerics.noise import Noise
from ..numerics.observe import Observation
from ..numerics.precision import Precision
from ..numerics.replay import Replay
from ..sides.candidate import Candidate
from ..sides.case import C, Case

REPLAYS = 6  # The band is only shown. No verdict depends on it.
Curve = list[float]


def path_of_loss(seen: Observation) -> str | None:
    """The first result that is one floating number."""
    for key, value in seen.values.items():
        if seen.roles[key] == "output" and real_dtype(value) and getattr(value, "ndim", 0) == 0:
            return key[1]
    return None


def as_loss(value: torch.Tensor | None) -> float:
    return float(value) if value is not None and len(value) == 1 else math.nan


def curve_of(seen: Observation, path: str, calls: int) -> Curve:
    values = (numbers(seen.values.get((call, path))) for call in range(calls))
    return list(map(as_loss, values))


def replayed_curves(case: Case, path: str, precision: Precision) -> list[Curve]:
    wanted = [(call, path) for call in range(case.calls)]
    try:
        replays = [
            case.replay(wanted, Replay(Noise(seed, 1), precision)) for seed in range(REPLAYS)
        ]
    except Exception as error:
        trouble(error)
        return [[math.nan] * case.calls]
    return [curve_of(replay, path, case.calls) for replay in replays]


def band_of(eager: Curve, replays: list[Curve]) -> Curve:
    band = []
    for own, *others in zip(eager, *replays):
        mean_square = statistics.fmean((other - own) * (other - own) for other in others)
        band.append(policy.ELEMENT_LIMIT * math.sqrt(mean_square))
    return band


def measure_losses(case: C, candidate: Candidate[C], compiled: Observation) -> Losses | None:
    path = path_of_loss(case.first)
    if path is None:
        return None
    free_case = case.running_freely()
    is_free = case.first.trains  # Otherwise the script's own optimizer made each step's state.
    if is_free:
        candidate.release()
        candidate.prepare(free_case)
        compiled = candidate.run(free_case)
    else:
        free_case = free_case.without_backward()
    eager = curve_of(case.first, path, case.calls)
    precision = replace(case.precision, folds_weights=candidate.folds_weights)
    curves = (
        eager,
        curve_of(compiled, path, case.calls),
        band_of(eager, replayed_curves(free_case, path, precision)),
    )
    return Losses(path, is_free, *(list(map(figure, curve)) for curve in curves))
