"""Fresh inputs that are distributed like the stored ones."""

from __future__ import annotations

from typing import Any

import torch

from ..numerics.tensors import FLOATS, Converter, is_plain
from .codec import StoredCall

FEWEST_DISTINCT = 5


def resample(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw from the values' own distribution. Masks, offsets and positions have structure, and are kept."""
    flat = values.detach().flatten()
    if flat.is_complex():
        parts = (resample(part, generator) for part in (values.real, values.imag))
        return torch.complex(*parts)
    if flat.dtype == torch.bool or flat.unique().numel() < FEWEST_DISTINCT or not bool(flat.double().isfinite().all()):
        return values
    if flat.dtype not in FLOATS:
        ascending = bool((values[..., 1:] >= values[..., :-1]).all())
        return values if ascending else flat[torch.randperm(flat.numel(), generator=generator)].view(values.shape)
    ordered = flat.double().sort().values
    places = torch.rand(flat.numel(), generator=generator, dtype=torch.float64) * (flat.numel() - 1)
    below = places.long().clamp(max=flat.numel() - 2)
    drawn = torch.lerp(ordered[below], ordered[below + 1], places - below)
    return (drawn if bool(flat.frac().any()) else drawn.round()).to(values.dtype).view(values.shape)


def fresh_calls(calls: list[StoredCall], seed: int) -> list[StoredCall]:
    generator = torch.Generator().manual_seed(seed)
    copy = Converter("cpu", copy=True)
    done: dict[int, Any] = {}

    def renew(value: object) -> object:
        if id(value) not in done:
            done[id(value)] = make(value)
        return done[id(value)]

    def make(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_plain(value) and value.dim():
            fresh = copy(value)
            own = fresh[tuple(slice(1 if stride == 0 else None) for stride in fresh.stride())]
            own.copy_(resample(own.clone(), generator))
            return fresh.requires_grad_(value.requires_grad)
        if type(value) in (list, tuple):
            return type(value)(map(renew, value))
        return {key: renew(item) for key, item in value.items()} if type(value) is dict else value

    return [{**call, "args": renew(call["args"]), "kwargs": renew(call["kwargs"])} for call in calls]
