"""Working through large tensors a block at a time, so that temporaries are small and stay in the
CPU's cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

BLOCK = 1 << 17
LARGE = 1 << 18


def is_large(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() >= LARGE and tensor.device.type == "cpu")


def blocks(*tensors: torch.Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Flat, matching parts of tensors of one size.

    Small tensors come whole, and None stays None.
    """
    flat = [None if tensor is None else tensor.reshape(-1) for tensor in tensors]
    assert flat[0] is not None
    count = flat[0].numel()
    step = BLOCK if count >= LARGE else LARGE
    for start in range(0, max(count, 1), step):
        yield tuple(None if tensor is None else tensor[start : start + step] for tensor in flat)


def map_blocks(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor | None, overwrite: bool = False
) -> torch.Tensor:
    """The result has the first tensor's shape.

    With `overwrite` it takes its memory too, if the dtype is right.
    """
    first = tensors[0]
    out = None
    assert first is not None
    for number, parts in enumerate(blocks(*tensors)):
        done = function(*parts)
        if out is None:
            out = (
                first
                if overwrite and done.dtype == first.dtype
                else first.new_empty(first.shape, dtype=done.dtype)
            )
        out.view(-1)[number * BLOCK : number * BLOCK + len(done)] = done
    assert out is not None
    return out
