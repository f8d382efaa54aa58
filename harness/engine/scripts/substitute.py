"""Handing a script eager's numbers in place of compiled's, and changing nothing else.

If its own check passes only then, the values that it compares are the ones that were judged.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_private
from ..live_calls.call_observer import CallObserver
from ..live_calls.live_call import LiveCall
from ..numerics.tensors import bitwise_equal, is_plain
from ..numerics.walk import Slot

# By path, and the leaves that their gradients reach.
EagerResults = tuple[dict[str, Any], list[torch.Tensor]]


class EagerGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, graph: tuple[list[torch.Tensor], list[torch.Tensor]], *sources: torch.Tensor
    ) -> Any:
        context.graph = graph
        context.set_materialize_grads(False)
        return tuple(end.detach() for end in graph[0])

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        ends, given = zip(
            *(pair for pair in zip(context.graph[0], cotangents) if pair[1] is not None)
        )
        return None, *torch.autograd.grad(
            ends, context.graph[1], given, retain_graph=True, allow_unused=True
        )


def run_eager(live: LiveCall) -> EagerResults:
    with live.snapshot.copy() as call:
        observer = CallObserver(call, live.subject, ())
        observer.before()
        reached = observer.after(live.case.call_target(observer))
    return {slot.path: slot.value for slot in reached}, [
        call.leaves[number] for number in live.sources
    ]


def with_eager_values(live: LiveCall, out: object, results: EagerResults) -> object:
    eager, leaves = results
    differentiable = {}
    for slot in live.reached:
        replacement: Any = eager.get(slot.path)
        overwrite(slot, replacement)
        if slot.path.startswith("out") and can_take_graph_of(slot.value, replacement):
            differentiable[id(slot.value)] = replacement
    if isinstance(out, float):
        return eager.get("out", out)
    if not differentiable:
        return out
    linked = EagerGradients.apply((list(differentiable.values()), leaves), *live.sources.values())
    replacements = dict(zip(differentiable, linked))
    return torch_private.tree_map(lambda value: replacements.get(id(value), value), out)


def are_like_tensors(own: object, other: object) -> bool:
    if not isinstance(own, torch.Tensor) or not isinstance(other, torch.Tensor):
        return False
    return is_plain(own) and (own.shape, own.dtype) == (other.shape, other.dtype)


def can_take_graph_of(own: torch.Tensor, other: torch.Tensor) -> bool:
    return (
        are_like_tensors(own, other)
        and bool(own.grad_fn and other.grad_fn)
        and own.stride() == other.stride()
    )


def overwrite(slot: Slot, replacement: Any) -> None:
    own = slot.value
    if isinstance(own, float) and isinstance(replacement, float) and slot.put:
        slot.put(replacement)
    elif (
        are_like_tensors(own, replacement)
        and 0 not in own.stride()
        and not bitwise_equal(own, replacement)
    ):
        with torch.inference_mode(own.is_inference()):
            own.data.copy_(torch.Tensor.detach(replacement))
