"""The gradient of a well-classified sample is tiny; the decomposition cancels it to 0."""

from collections.abc import Callable

import torch


def loss(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.soft_margin_loss(x, torch.ones_like(x))


def build() -> Callable[..., torch.Tensor]:
    return loss
