"""Handing a script eager's numbers in place of compiled's, and changing nothing else.

If its own check passes only then, the values that it compares are the ones that were judged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from ..numerics.tensors import is_plain
from ..numerics.walk import tensor_slots
from .call import CallObserver, LiveCall


class EagerGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: tuple[list[torch.Tensor], list[torch.Tensor]], *sources: torch.Tensor) -> Any:
        context.graph = graph
        context.set_materialize_grads(False)
        return tuple(end.detach() for end in graph[0])

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        ends, given = zip(*(pair for pair in zip(context.graph[0], cotangents) if pair[1] is not None))
        return None, *torch.autograd.grad(ends, context.graph[1], given, retain_graph=True, allow_unused=True)


def with_eager_values(live: LiveCall, out: Any, aside: Callable[[Callable[[], Any]], Any]) -> Any:
    def run_eager() -> tuple[dict[str, Any], list[torch.Tensor]]:
        with live.snapshot.copy() as call:
            reached = live.eager.run(CallObserver(call, live.eager.subject, ()))[1]
        return {slot.path: slot.value for slot in reached}, [call.leaves[number] for number in live.sources]

    if (ran := aside(run_eager)) is None:
        return out
    eager, leaves = ran
    differentiable = {}
    for slot in live.reached:
        own, other = slot.value, eager.get(slot.path)
        if isinstance(own, float) and isinstance(other, float) and slot.put:
            slot.put(other)
    for slot in tensor_slots(live.reached):
        own, other = slot.value, eager.get(slot.path)
        if isinstance(other, torch.Tensor) and is_plain(own) and (own.shape, own.dtype) == (other.shape, other.dtype):
            if 0 not in own.stride() and not torch.equal(own.data, other.data):
                with torch.inference_mode(own.is_inference()):
                    own.data.copy_(other.data)
            if slot.path.startswith("out") and own.grad_fn and other.grad_fn and own.stride() == other.stride():
                differentiable[id(own)] = other
    if isinstance(out, float):
        return eager.get("out", out)
    if not differentiable:
        return out
    linked = EagerGradients.apply((list(differentiable.values()), leaves), *live.sources.values())
    replacements = dict(zip(differentiable, linked))
    return torch_private.tree_map(lambda value: replacements.get(id(value), value), out)
