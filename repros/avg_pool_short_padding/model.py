"""Eager takes a padding of one number for both dimensions; the bug fails an assertion in backward."""

from collections.abc import Callable

import torch


def pool(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.avg_pool2d(x, kernel_size=(2, 2), padding=(0,))


def build() -> Callable[..., torch.Tensor]:
    return pool
