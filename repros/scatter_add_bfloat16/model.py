"""On one thread, inductor adds each term in bfloat16, where eager adds in float32. 600 ones then sum to 256."""

from collections.abc import Callable

import torch


def count(totals: torch.Tensor, index: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    return totals.scatter_add(0, index, terms)


def build() -> Callable[..., torch.Tensor]:
    return count
