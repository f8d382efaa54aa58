"""Patterns of values for a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..numerics.tensors import FLOATS, cast_values
from .arguments import Argument

FEWEST_DISTINCT = 5
# The most values that stand for a distribution, since sorting takes longer than most programs.
QUANTILES = 1 << 14
# Of the elements, for a pattern that only puts special values among ordinary ones.
SPECIAL_SHARE = 0.1
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Draw:
    """Random numbers in float64, in the shape of the tensor that they replace."""

    old: torch.Tensor
    generator: torch.Generator
    scale: float

    def normal(self) -> torch.Tensor:
        return torch.randn(self.old.shape, generator=self.generator, dtype=torch.float64)

    def uniform(self) -> torch.Tensor:
        return torch.rand(self.old.shape, generator=self.generator, dtype=torch.float64)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.old.shape, dtype=torch.float64)

    def positive(self) -> torch.Tensor:
        return (self.uniform() + 0.25) * self.scale

    def signed(self) -> torch.Tensor:
        return self.normal() * self.scale

    def one_of(
        self, choices: list[float] | list[int], dtype: torch.dtype = torch.float64
    ) -> torch.Tensor:
        return torch.tensor(choices, dtype=dtype)[(self.uniform() * len(choices)).long()]

    def among_old(self, special: float) -> torch.Tensor:
        order = self.uniform()
        return self.old.double().masked_fill(
            (order < SPECIAL_SHARE) | (order == order.min()), special
        )

    def ascending(self) -> torch.Tensor:
        return self.signed().flatten().sort().values.view(self.old.shape)

    def extremes(self, margin: int) -> torch.Tensor:
        limits = torch.iinfo(self.old.dtype)
        lowest = limits.min + margin if limits.min else 0
        return self.one_of(
            [lowest, lowest + 1, max(lowest, -1), 0, 1, limits.max - 1, limits.max], torch.int64
        )

    def whole_range(self) -> torch.Tensor:
        limits = torch.iinfo(self.old.dtype)
        return torch.randint(
            limits.min + bool(limits.min), limits.max, self.old.shape, generator=self.generator
        )


@dataclass(frozen=True)
class Pattern:
    text: str  # With a place for the scale, where it takes one.
    floats: Callable[[Draw], torch.Tensor] | None = None
    integers: Callable[[Draw], torch.Tensor] | None = None
    may_overflow: bool = False  # It then counts only where the reference's results are finite.
    repeats: bool = False  # It has few distinct values.


def small_integers(draw: Draw) -> torch.Tensor:
    return draw.one_of([-2, -1, 0, 1, 2])


PATTERNS = {
    "fresh": Pattern("new values like the given ones"),
    "signed": Pattern(
        "values of both signs{}", Draw.signed, lambda draw: (draw.signed() * 10).round()
    ),
    "negative": Pattern(
        "negative values{}",
        lambda draw: -draw.positive(),
        lambda draw: -(draw.positive() * 50).ceil(),
    ),
    "positive": Pattern(
        "positive values{}", Draw.positive, lambda draw: (draw.positive() * 50).ceil()
    ),
    "zeros": Pattern("all zeros", Draw.zeros, Draw.zeros, repeats=True),
    "signed zeros": Pattern(
        "only the values -1, -0.0, 0.0 and 1",
        lambda draw: draw.one_of([-1.0, -0.0, 0.0, 1.0]),
        repeats=True,
    ),
    "ties": Pattern("whole numbers from -2 to 2", small_integers, small_integers, repeats=True),
    "halves": Pattern(
        "multiples of 0.5", lambda draw: (draw.normal() * 6).round() / 2, repeats=True
    ),
    "equal": Pattern(
        "all values equal",
        lambda draw: draw.zeros() + 0.7,
        lambda draw: draw.zeros() + 1,
        repeats=True,
    ),
    "shifted": Pattern("values that lie close together{}", lambda draw: draw.normal() + draw.scale),
    "spread": Pattern(
        "values from 1e-3 to 1e3",
        lambda draw: draw.normal().sign() * 10 ** (draw.uniform() * 6 - 3),
        may_overflow=True,
    ),
    "ascending": Pattern("ascending values", Draw.ascending),
    "descending": Pattern("descending values", lambda draw: -draw.ascending()),
    "nan": Pattern("some NaN values", lambda draw: draw.among_old(math.nan)),
    "inf": Pattern("some values of inf", lambda draw: draw.among_old(math.inf), may_overflow=True),
    "-inf": Pattern(
        "some values of -inf", lambda draw: draw.among_old(-math.inf), may_overflow=True
    ),
    "whole range": Pattern(
        "integers from the whole range of their dtype", integers=Draw.whole_range, may_overflow=True
    ),
    "near extremes": Pattern(
        "integers near the limits of their dtype",
        integers=lambda draw: draw.extremes(1),
        may_overflow=True,
    ),
    "extremes": Pattern(
        "integers at the limits of their dtype",
        integers=lambda draw: draw.extremes(0),
        may_overflow=True,
    ),
}
NOT_FINITE = ("nan", "inf", "-inf")
# What a mask or an index becomes, from its lowest and its highest value.
WITHIN_RANGE: dict[str, Callable[[Draw, float, float], torch.Tensor]] = {
    "zeros": lambda draw, low, high: draw.zeros() + low,
    "equal": lambda draw, low, high: draw.zeros() + high,
    "ties": lambda draw, low, high: draw.one_of([low, high]),
}


def is_ascending(values: torch.Tensor) -> bool:
    return (
        values.dim() > 0
        and values.shape[-1] > 1
        and bool((values[..., 1:] >= values[..., :-1]).all())
    )


def sample_of(flat: torch.Tensor, generator: torch.Generator, count: int) -> torch.Tensor:
    """All of it, if it has just that many."""
    if len(flat) == count:
        return flat
    return flat.index_select(
        0, torch.randint(len(flat), (count,), generator=generator, dtype=torch.int32)
    )


def resample(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw from the values' own distribution.

    Masks, offsets and positions have structure, and are kept.
    """
    flat = values.flatten()
    if flat.is_complex():
        return torch.complex(resample(values.real, generator), resample(values.imag, generator))
    if flat.dtype not in FLOATS + INTEGERS or flat.numel() < FEWEST_DISTINCT:
        return values
    ordered = sample_of(flat, generator, min(len(flat), QUANTILES)).sort().values
    distinct = 1 + int((ordered[1:] != ordered[:-1]).sum())
    if distinct < FEWEST_DISTINCT or not all(bool(end.isfinite()) for end in flat.aminmax()):
        return values
    if flat.dtype in INTEGERS:
        return (
            values
            if is_ascending(values)
            else flat[torch.randperm(len(flat), generator=generator)].view(values.shape)
        )
    # Quantiles between the sample's own values, so that no value is merely one of the given ones.
    places = torch.rand(min(len(flat), QUANTILES), generator=generator, dtype=torch.float64) * (
        len(ordered) - 1
    )
    below = places.long().clamp(max=len(ordered) - 2)
    drawn = torch.lerp(ordered[below].double(), ordered[below + 1].double(), places - below)
    drawn = (drawn if bool(ordered.frac().any()) else drawn.round()).to(values.dtype)
    return sample_of(drawn, generator, len(flat)).view(values.shape)


def drawn_values(name: str, draw: Draw, argument: Argument) -> torch.Tensor | None:
    """None where the pattern has nothing for a tensor of this kind."""
    old = draw.old
    pattern = PATTERNS[name]
    if old.dtype == torch.bool:
        return WITHIN_RANGE[name](draw, 0, 1) if name in WITHIN_RANGE else None
    if argument.is_index:  # Offsets and positions ascend, and must go on doing so.
        is_free = name in WITHIN_RANGE and not is_ascending(argument.given)
        return WITHIN_RANGE[name](draw, old.min().item(), old.max().item()) if is_free else None
    if old.dtype in INTEGERS:
        values = pattern.integers(draw) if pattern.integers else None
        return values.abs() if values is not None and old.dtype == torch.uint8 else values
    if pattern.floats is None or old.dtype not in FLOATS:
        return None
    is_additive_mask = not bool(argument.given.isfinite().all())
    return None if is_additive_mask else pattern.floats(draw)


def within_bounds(values: torch.Tensor, bounds: tuple[float, float] | None) -> torch.Tensor:
    if bounds is None:
        return values
    return values.double().nan_to_num(bounds[0], math.inf, -math.inf).clamp(*bounds)


def new_values(name: str, draw: Draw, argument: Argument) -> torch.Tensor | None:
    old = draw.old
    if name == "fresh":
        return resample(old, draw.generator)
    values = drawn_values(name, draw, argument) if old.numel() else None
    if values is None:
        return None
    values = within_bounds(values, argument.bounds)
    return (
        cast_values(values, old.dtype) if old.is_floating_point() else values.long().to(old.dtype)
    )
