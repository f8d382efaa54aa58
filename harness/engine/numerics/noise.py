"""Random errors of the size that rounding makes.

They never touch the program's own random state.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

import torch

UNIT_VARIANCE = math.sqrt(12)
EXPONENT_BITS = {
    torch.float32: (torch.int32, 0x7F800000),
    torch.float64: (torch.int64, 0x7FF0000000000000),
}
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
                -(2**31),
                2**31 - 1,
                (like.numel(),),
                generator=generator,
                dtype=torch.int32,
                device="cpu",
            )
            keys = _positions[like.device] = keys.to(like.device)
    return keys[: like.numel()].view(like.shape)


class Noise:
    """The errors of one replay, `gain` times their natural size.

    Real rounding is a function of the value, so equal values err alike and their errors add up; but
    vector lanes and scalar tails can treat equal values differently. Even replays therefore hash
    each value, and odd ones each position.
    """

    def __init__(self, seed: int, gain: float) -> None:
        self.random = random.Random(seed)
        self.gain = gain
        self.by_value = seed % 2 == 0
        self.salt = 0  # Tells the same position in different blocks apart.

    def for_blocks(self) -> Iterator[Noise]:
        """One for each block of a tensor.

        Equal values still err alike, whichever block they are in.
        """
        seed = self.random.getrandbits(64) * 2 + (not self.by_value)
        while True:
            block = Noise(seed, self.gain)
            block.salt = self.random.getrandbits(30) * 2
            yield block

    def add(
        self,
        values: torch.Tensor,
        width: torch.Tensor,
        times: float,
        by_value: bool,
        like: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Add even errors, `times * width` wide, by multiply-shift hashing.

        One is drawn for each element of `like`.
        """
        like = values if like is None else like
        keys = like.view(EXPONENT_BITS[like.dtype][0]) if by_value else position_keys(like)
        bits = keys.element_size() * 8
        factor, offset = (self.random.getrandbits(bits) - (1 << bits - 1) for _ in range(2))
        draws = (keys * (factor ^ (0 if by_value else self.salt) | 1)).add_(offset).to(like.dtype)
        return torch.addcmul(values, draws, width, value=self.gain * times * 2.0**-bits)

    def shake(
        self, values: torch.Tensor, deviation: torch.Tensor, by_value: bool | None = None
    ) -> torch.Tensor:
        """Add errors with these standard deviations, without creating an infinity or a NaN."""
        if values.is_complex():
            real = torch.view_as_real(values.resolve_conj())
            return torch.view_as_complex(
                self.shake(real, deviation.unsqueeze(-1), by_value).contiguous()
            )
        wide = values if values.dtype in EXPONENT_BITS else values.float()
        moved = self.add(
            wide, deviation, UNIT_VARIANCE, self.by_value if by_value is None else by_value
        )
        return keep_finite(moved.to(values.dtype), values)

    def shift(
        self, values: torch.Tensor, deviation: torch.Tensor, groups: list[int]
    ) -> torch.Tensor:
        """Does what `shake` does, with one draw for each group."""
        return keep_finite(
            self.add(values, deviation, UNIT_VARIANCE, False, values.new_empty(groups)), values
        )

    def round(self, exact: torch.Tensor, dtype: torch.dtype, width: float = 1.0) -> torch.Tensor:
        """Round up or down at random, without bias. A value that fits is kept."""
        nearest = exact.to(dtype)
        back = nearest.to(exact.dtype)
        # Common where a sparse gradient is added to another.
        if self.salt and torch.equal(back, exact):
            return nearest
        moved = self.add(exact, spacing(exact, dtype), width, self.by_value).to(dtype)
        return torch.where(back == exact, nearest, keep_finite(moved, nearest))

    def round_number(self, number: float, dtype: torch.dtype) -> float:
        exact = torch.tensor(number, dtype=torch.float64, device="cpu")
        return float(self.round(exact, dtype)) if abs(number) < torch.finfo(dtype).max else number

    def factor(self, deviation: float) -> float:
        return 1 + self.random.uniform(-0.5, 0.5) * UNIT_VARIANCE * self.gain * deviation


def all_finite(values: torch.Tensor) -> bool:
    return not values.numel() or all(
        math.isfinite(end) for end in map(float, torch.aminmax(values))
    )


def keep_finite(moved: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if moved.element_size() == 1 or all_finite(moved):
        return moved
    return torch.where(moved.isfinite() & original.isfinite(), moved, original)
