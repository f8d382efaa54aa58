"""Backward looks for the sum that equals the minimum; the bug rounds only one of them, finds none and divides by 0."""

from collections.abc import Callable

import torch


def smallest(x: torch.Tensor) -> torch.Tensor:
    return x.abs().sum(0).amin()


def build() -> Callable[..., torch.Tensor]:
    return smallest
