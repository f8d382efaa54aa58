"""The last window overhangs and holds two elements; the bug divides their gradient by three."""

from collections.abc import Callable

import torch


def pool(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.avg_pool1d(x, kernel_size=3, stride=3, ceil_mode=True)


def build() -> Callable[..., torch.Tensor]:
    return pool
