"""Random errors of the size that rounding makes. They never touch the program's own random state."""

from __future__ import annotations

import math
import random

import torch

UNIT_VARIANCE = math.sqrt(12)
EXPONENT_BITS = {torch.float32: (torch.int32, 0x7F800000), torch.float64: (torch.int64, 0x7FF0000000000000)}
_positions: dict[torch.device, torch.Tensor] = {}


def unit_roundoff(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) / 2


def spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The distance between neighbouring numbers of `dtype` at each value."""
    integer, mask = EXPONENT_BITS[values.dtype]
    info = torch.finfo(dtype)
    return (values.view(integer) & mask).view(values.dtype).clamp_(min=info.tiny).mul_(info.eps)


def position_keys(like: torch.Tensor) -> torch.Tensor:
    keys = _positions.get(like.device)
    if keys is None or keys.numel() < like.numel():
        generator = torch.Generator().manual_seed(0)
        with torch.inference_mode(False):
            keys = torch.randint(
                -(2**31), 2**31 - 1, (like.numel(),), generator=generator, dtype=torch.int32, device="cpu"
            )
            keys = _positions[like.device] = keys.to(like.device)
    return keys[: like.numel()].view(like.shape)


class Noise:
    """The errors of one replay, `gain` times their natural size.

    Real rounding is a function of the value, so equal values err alike and their errors add up; but
    vector lanes and scalar tails can treat equal values differently. Even replays therefore hash each
    value, and odd ones each position.
    """

    def __init__(self, seed: int, gain: float) -> None:
        self.random, self.gain = random.Random(seed), gain
        self.by_value = seed % 2 == 0

    def uniform(self, like: torch.Tensor, by_value: bool) -> torch.Tensor:
        """Values in [-0.5, 0.5), by multiply-shift hashing."""
        keys = like.view(EXPONENT_BITS[like.dtype][0]) if by_value else position_keys(like)
        width = keys.element_size() * 8
        factor, offset = (self.random.getrandbits(width) - (1 << width - 1) for _ in range(2))
        return (keys * (factor | 1)).add_(offset).to(like.dtype).mul_(2.0**-width)

    def shake(self, values: torch.Tensor, deviation: torch.Tensor, by_value: bool | None = None) -> torch.Tensor:
        """Add errors with these standard deviations, without creating an infinity or a NaN."""
        if values.is_complex():
            real = torch.view_as_real(values.resolve_conj())
            return torch.view_as_complex(self.shake(real, deviation.unsqueeze(-1), by_value).contiguous())
        wide = values if values.dtype in EXPONENT_BITS else values.float()
        error = self.uniform(wide, self.by_value if by_value is None else by_value)
        error = error.mul_(deviation).nan_to_num_(0.0, 0.0, 0.0)
        moved = torch.add(wide, error, alpha=self.gain * UNIT_VARIANCE)
        return keep_finite(moved.to(values.dtype), values)

    def shift(self, values: torch.Tensor, deviation: torch.Tensor, groups: list[int]) -> torch.Tensor:
        """Like `shake`, with one draw for each group."""
        error = (deviation * self.uniform(values.new_empty(groups), False)).nan_to_num_(0.0, 0.0, 0.0)
        return keep_finite(torch.add(values, error, alpha=self.gain * UNIT_VARIANCE), values)

    def round(self, exact: torch.Tensor, dtype: torch.dtype, width: float = 1.0) -> torch.Tensor:
        """Round up or down at random, without bias. A value that fits is kept."""
        nearest = exact.to(dtype)
        fits = nearest.to(exact.dtype) == exact
        error = self.uniform(exact, self.by_value).mul_(spacing(exact, dtype))
        moved = torch.add(exact, error, alpha=self.gain * width).to(dtype)
        return torch.where(fits, nearest, keep_finite(moved, nearest))

    def round_number(self, number: float, dtype: torch.dtype) -> float:
        exact = torch.tensor(number, dtype=torch.float64, device="cpu")
        return float(self.round(exact, dtype)) if abs(number) < torch.finfo(dtype).max else number

    def factor(self, deviation: float) -> float:
        return 1 + self.random.uniform(-0.5, 0.5) * UNIT_VARIANCE * self.gain * deviation


def all_finite(values: torch.Tensor) -> bool:
    return not values.numel() or all(math.isfinite(end) for end in map(float, torch.aminmax(values)))


def keep_finite(moved: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if moved.element_size() == 1 or all_finite(moved):
        return moved
    return torch.where(moved.isfinite() & original.isfinite(), moved, original)
