"""With fallback_random, inductor expects torch.normal to keep the layout of std; its result is contiguous."""

from collections.abc import Callable

import torch


def sample(mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return torch.normal(mean, std)


def build() -> Callable[..., torch.Tensor]:
    return sample
