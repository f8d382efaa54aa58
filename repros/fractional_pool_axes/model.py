"""The three samples place the windows in depth, height and width; the bug reads them in reverse."""

from collections.abc import Callable

import torch


def pool(x: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.fractional_max_pool3d(x, 1, output_size=(3, 1, 1), _random_samples=samples)


def build() -> Callable[..., torch.Tensor]:
    return pool
