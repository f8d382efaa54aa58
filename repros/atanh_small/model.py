"""atanh(x) is about x near 0; the vectorised formula rounds 1 + x and gives 0."""

from collections.abc import Callable

import torch


def inverse(x: torch.Tensor) -> torch.Tensor:
    return torch.atanh(x)


def build() -> Callable[..., torch.Tensor]:
    return inverse
