"""view_copy takes any layout in eager, but is traced as a view followed by a copy."""

from collections.abc import Callable

import torch


def flatten(x: torch.Tensor) -> torch.Tensor:
    return torch.view_copy(x, (12,))


def build() -> Callable[..., torch.Tensor]:
    return flatten
