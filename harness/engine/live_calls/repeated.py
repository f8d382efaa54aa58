"""Several calls as one, so that whatever a program remembers from the first is
there for the next.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...core.call import Args, Call, Kwargs
from .. import torch_private
from ..bundles.codec import StoredCall
from ..numerics.tensors import is_plain


def tensors_of(value: object) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in torch_private.tree_leaves(value)
        if isinstance(leaf, torch.Tensor) and is_plain(leaf)
    ]


def kept(result: object, call: Call) -> object:
    """A result that the next call may rightly write over is copied: a view of an input, or one of a
    CUDA graph.
    """
    inputs = set(map(torch_private.storage_id, tensors_of(call)))
    at_risk = {
        id(one)
        for one in tensors_of(result)
        if one.is_cuda or torch_private.storage_id(one) in inputs
    }
    if not at_risk:
        return result
    return torch_private.tree_map(
        lambda value: value.clone() if id(value) in at_risk else value, result
    )


def in_memory_of(earlier: Call, call: Call) -> Call:
    """Returns the call with its values written into the earlier call's tensors, as a loop that
    reuses its buffers does.
    """

    def form(tensor: torch.Tensor) -> object:
        return (
            tensor.shape,
            tensor.dtype,
            tensor.device,
            tensor.is_contiguous(),
            tensor.requires_grad,
        )

    old = tensors_of(earlier)
    new = tensors_of(call)
    are_apart = all(
        len(set(map(torch_private.storage_id, group))) == len(group) for group in (old, new)
    )
    can_be_written = all(tensor.is_contiguous() and not tensor.requires_grad for tensor in old)
    if not (are_apart and can_be_written and list(map(form, old)) == list(map(form, new))):
        return call
    written = {id(tensor): target.copy_(tensor) for target, tensor in zip(old, new)}
    reused: Call = torch_private.tree_map(lambda value: written.get(id(value), value), call)
    return reused


class Repeated:
    def __init__(self, program: Callable[..., object]) -> None:
        self.program = program

    def __call__(self, *calls: tuple[Args, Kwargs]) -> list[object]:
        """They are plain tuples, which input.pt can hold."""
        results = []
        latest = None
        for call in map(Call._make, calls):
            latest = in_memory_of(latest, call) if latest else call
            results.append(kept(self.program(*latest.args, **latest.kwargs), latest))
        return results


def as_one_call(program: Any, calls: list[StoredCall]) -> tuple[Any, Args, Kwargs]:
    if len(calls) == 1:
        return program, calls[0]["args"], calls[0]["kwargs"]
    return Repeated(program), [(call["args"], call["kwargs"]) for call in calls], {}
