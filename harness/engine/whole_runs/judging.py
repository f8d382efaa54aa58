"""Whether the other run's value at a checkpoint is within rounding of this run's."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

import torch

from ...core import policy
from ...core.failures import in_words
from ...core.judge.whole_runs import judge_other_side
from ...core.whole_runs import Origin
from ...core.words import number
from ..comparison import Request, examine
from ..live_calls.aside import aside
from ..live_calls.live_call import KnownResults
from ..numerics.envelope import unequal
from ..numerics.tensors import bitwise_equal, dense
from .segment import RESULT, Segment

MOST_OPERATORS = 3  # That are named, where several lead to one result.


@dataclass(frozen=True)
class Gap:
    """Both are relative to the RMS of the leader's values, and infinite for NaN or integers."""

    rms: float
    largest: float

    @classmethod
    def between(cls, own: torch.Tensor, other: torch.Tensor) -> Gap:
        if not own.is_floating_point():
            return cls(math.inf, math.inf)
        differences = torch.where(unequal(own, other), own - other, 0).abs()
        size = float(other.nan_to_num(0, 0, 0).norm(dtype=torch.float64)) / math.sqrt(own.numel())
        largest = float(differences.max())
        if not largest:  # They differ only in the sign of a zero.
            return cls(0.0, 0.0)
        if not math.isfinite(largest) or not size:
            return cls(math.inf, math.inf)
        rms = float(differences.norm(dtype=torch.float64)) / math.sqrt(own.numel())
        return cls(rms / size, largest / size)

    def is_within(self, other: Gap, factor: float) -> bool:
        return self.rms <= factor * other.rms and self.largest <= factor * other.largest


@dataclass(frozen=True)
class Assessed:
    kind: Literal["rounding", "values", "random numbers", "undecided"]
    gap: Gap
    bound: float = 0.0  # On the RMS difference, relative like the gap.
    detail: str = ""


def origin_of(segment: Segment) -> Origin:
    """Where several calls lead to one result, all that compute something are named."""
    operations = [one for one in segment.operations if one.origin.operator]
    computing = [one.origin for one in operations if not one.is_exact]
    drawn = [start.origin for start in segment.starts if start.origin]
    origins = computing or [one.origin for one in operations] or drawn
    if not origins:
        return Origin()
    operators = list(dict.fromkeys(str(origin.operator) for origin in origins))
    last = origins[-1]
    modules = [origin.module.split(".") for origin in origins if origin.module]
    alike = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*modules))
    shared = ".".join(parts[0] for parts in alike) or None
    kind = last.module_type if shared == last.module else None
    named = ", ".join(operators[-MOST_OPERATORS:])
    return Origin(shared or None, kind, named, last.line, last.call)


def is_in_last_digits(own: torch.Tensor, other: torch.Tensor) -> bool:
    if not own.is_floating_point():
        return False
    unit = policy.LAST_DIGITS_OF_GIVEN * torch.finfo(own.dtype).eps
    share = min(unit, policy.LARGEST_LAST_DIGITS)
    typical = float(other.nan_to_num(0, 0, 0).abs().float().median())
    return torch.allclose(own, other, rtol=share, atol=share * typical, equal_nan=True)


def is_distributed_alike(own: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the means and the deviations are as close as those of two samples should be."""
    if own.numel() < policy.FEWEST_FOR_MOMENTS or own.is_complex():
        return True
    deviations, means = torch.std_mean(torch.stack([own, other]).double().flatten(1), dim=1)
    error = policy.MOMENT_LIMIT * float(deviations.max()) * math.sqrt(2 / own.numel())
    return abs(float(means.diff())) <= error and abs(float(deviations.diff())) <= error


def size_in_words(own: torch.Tensor, other: torch.Tensor, gap: Gap) -> str:
    differing = int(unequal(own, other).sum())
    what = f"Of its {own.numel():,} elements, {differing:,} differ{'s' * (differing == 1)}"
    if not math.isfinite(gap.rms):
        return f"{what}." if own.numel() > 1 else ""
    size = f"The difference is {number(gap.rms)} of its size."
    return f"{what}. {size}" if own.numel() > 1 else size


class SegmentJudge:
    def __init__(self) -> None:
        # By origin and form: the largest gap that replays have shown to be rounding.
        self.passed: dict[object, Assessed] = {}

    def assess(self, segment: Segment, own: torch.Tensor, other: torch.Tensor) -> Assessed:
        """Takes two dense tensors of one form that differ."""
        gap = Gap.between(own, other)
        has_other_draws = any(start.is_other_draw for start in segment.starts)
        if not segment.operations or has_other_draws:
            return self.assess_given(own, other, gap, has_other_draws)

        functions = tuple(operation.func for operation in segment.operations)
        key = (origin_of(segment), functions, own.shape, own.dtype)
        known = self.passed.get(key)
        if known and gap.is_within(known.gap, policy.BOUND_REUSE):
            return Assessed("rounding", gap, known.bound)
        try:
            assessed = aside(lambda: self.examine(segment, own, other, gap))
        except Exception as error:
            return Assessed("undecided", gap, detail=f"It cannot be replayed: {in_words(error)}.")
        if assessed.kind == "rounding" and math.isfinite(gap.largest):
            self.passed[key] = assessed
        return assessed

    def assess_given(
        self, own: torch.Tensor, other: torch.Tensor, gap: Gap, has_other_draws: bool
    ) -> Assessed:
        """It was loaded or drawn, so nothing can be replayed."""
        if is_in_last_digits(own, other):
            return Assessed(
                "rounding", gap, policy.LAST_DIGITS_OF_GIVEN * torch.finfo(own.dtype).eps
            )
        if not has_other_draws:
            return Assessed("values", gap, detail=size_in_words(own, other, gap))
        if is_distributed_alike(own, other):
            return Assessed("random numbers", gap)
        return Assessed("random numbers", gap, detail="Its mean or its deviation differs too.")

    def examine(
        self, segment: Segment, own: torch.Tensor, other: torch.Tensor, gap: Gap
    ) -> Assessed:
        if not bitwise_equal(dense(segment.first.values[RESULT]), own):
            detail = (
                "It does not repeat itself, or something other than torch's operators wrote it."
            )
            return Assessed("undecided", gap, detail=detail)

        seen = segment.observation_of(other)
        seen.devices = segment.first.devices
        evidence = examine(segment, KnownResults(seen), Request())
        finding = judge_other_side(evidence)
        bound = evidence.comparison.coarsest or 0.0 if evidence.comparison else 0.0
        if finding == "changed":
            return Assessed("values", gap, bound, size_in_words(own, other, gap))
        if finding == "inconclusive":
            return Assessed("undecided", gap, bound, "Its own rounding is too large to check it.")
        return Assessed("rounding", gap, bound)
