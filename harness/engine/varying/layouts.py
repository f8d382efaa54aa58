"""The same values, laid out otherwise in memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

ROW_PADDING = 3


def within(tensor: torch.Tensor, length: int, part: slice) -> torch.Tensor:
    """Lays the tensor out as a part of a tensor with longer rows, whose other elements have like
    values in other places.
    """
    shape = (*tensor.shape[:-1], length)
    places = torch.arange(torch.Size(shape).numel()).flip(0) % tensor.numel()
    view = tensor.flatten()[places].view(shape)[..., part]
    return view.copy_(tensor)


def transposed(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.dim() < 2 or min(tensor.shape[-2:]) < 2:
        return None
    return tensor.mT.contiguous().mT if tensor.is_contiguous() else tensor.contiguous()


def strided(tensor: torch.Tensor) -> torch.Tensor:
    return within(tensor, 2 * tensor.shape[-1], slice(None, None, 2))


def padded(tensor: torch.Tensor) -> torch.Tensor | None:
    width = tensor.shape[-1]
    return within(tensor, width + ROW_PADDING, slice(width)) if tensor.numel() > width else None


def offset(tensor: torch.Tensor) -> torch.Tensor:
    return within(tensor.flatten(), tensor.numel() + 1, slice(1, None)).view(tensor.shape)


def expanded(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor[:1].clone().expand(tensor.shape) if len(tensor) > 1 else None


def channels_last(tensor: torch.Tensor) -> torch.Tensor | None:
    return (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if tensor.dim() > 3 and tensor.shape[1] > 1
        else None
    )


@dataclass(frozen=True)
class Layout:
    text: str  # It follows the tensor's name.
    # None where the tensor's shape has no such layout.
    apply: Callable[[torch.Tensor], torch.Tensor | None]


LAYOUTS = {
    "transposed": Layout("transposed in memory", transposed),
    "strided": Layout("as every second element of a larger tensor", strided),
    "channels last": Layout("in channels-last layout", channels_last),
    "padded": Layout("as a slice of a tensor with longer rows", padded),
    "offset": Layout("at a storage offset of 1", offset),
    "expanded": Layout("expanded along dimension 0", expanded),
}
SHARED = "shared"  # The argument becomes the very tensor that an earlier one is.


def laid_out(tensor: torch.Tensor, layout: str) -> torch.Tensor | None:
    return LAYOUTS[layout].apply(tensor) if tensor.dim() and tensor.numel() else None
