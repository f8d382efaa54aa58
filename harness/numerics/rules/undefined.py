"""Operators whose result torch leaves partly open: fresh memory, ties in sorting, repeated indices in a scatter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..tensors import is_inexact_type, is_plain
from .base import Call, Kind, OpRule
from .exact import Discontinuous, Exact

POISONS = (0.0, float("nan"), 12345.0, -12345.0)  # By variant. What changes between them is open.
Choice = Callable[[], Any]


def poison(tensor: torch.Tensor, variant: int) -> None:
    whole = variant % 2 if tensor.dtype == torch.bool else variant
    if is_plain(tensor):
        tensor.fill_(POISONS[variant] if is_inexact_type(tensor) else whole)


def has_repeats(values: torch.Tensor, dim: int) -> bool:
    return values.dim() > 0 and values.shape[dim] > 1 and bool((values.sort(dim).values.diff(dim=dim) == 0).any())


class Allocation(OpRule):
    kind = Kind.EMPTY

    def kept(self, call: Call) -> int:
        """How many of the result's elements have a value already."""
        return 0

    def run_in_float64(self, call: Call, widened: Callable[[bool], dict[str, Any]]) -> Any:
        kept, result = self.kept(call), super().run_in_float64(call, widened)
        if not kept:
            poison(result, 0)
        return result


class Resize(Allocation):
    def kept(self, call: Call) -> int:
        return int(call.tensors[0].untyped_storage().nbytes() // call.tensors[0].element_size())


class Sort(Discontinuous):
    def other_result(self, call: Call, variant: int) -> Choice | None:
        bound, values, dim = call.bound, call.tensors[0], call.bound.get("dim", -1)
        if bound.get("stable") or call.op.written or not has_repeats(values, dim):
            return None

        def reorder() -> tuple[torch.Tensor, torch.Tensor]:
            descending = bound.get("largest", True) if "k" in bound else bound.get("descending", False)
            order = (values.flip(dim) if variant % 2 else values).sort(dim=dim, descending=descending, stable=True)[1]
            order = values.shape[dim] - 1 - order if variant % 2 else order
            order = order.narrow(dim, 0, bound.get("k", values.shape[dim]))
            return values.gather(dim, order), order.contiguous()

        return reorder


class Put(OpRule):
    """Exact, unless it accumulates. Then every order of writing gives the same sum, up to rounding."""

    def kind_of(self, call: Call) -> Kind:
        return Kind.COMPOUND if call.bound.get("accumulate") or call.bound.get("reduce") else Kind.EXACT


class Scatter(Put):
    def other_result(self, call: Call, variant: int) -> Choice | None:
        bound, index, dim = call.bound, call.bound["index"], call.bound["dim"]
        if call.kind is not Kind.EXACT or "src" not in bound or "out" in bound or not has_repeats(index, dim):
            return None
        source = bound["src"][tuple(slice(size) for size in index.shape)]
        return lambda: call.op.func(bound["self"], dim, index.flip(dim), source.flip(dim))


class IndexCopy(Exact):
    def other_result(self, call: Call, variant: int) -> Choice | None:
        bound, index, dim = call.bound, call.bound["index"], call.bound["dim"]
        if "out" in bound or not has_repeats(index, 0):
            return None
        return lambda: call.op.func(bound["self"], dim, index.flip(0), bound["source"].flip(dim))


class IndexPut(Put):
    def other_result(self, call: Call, variant: int) -> Choice | None:
        indices, target = call.bound["indices"], call.bound["self"]
        listed = all(i is not None and i.dim() == 1 and i.dtype in (torch.int32, torch.int64) for i in indices)
        if call.kind is not Kind.EXACT or "out" in call.bound or not listed:
            return None
        places = torch.stack(torch.broadcast_tensors(*indices))
        if places.unique(dim=1).shape == places.shape:
            return None
        source = call.bound["values"].expand(places.shape[1], *target.shape[len(indices) :])
        return lambda: call.op.func(target, list(places.flip(1)), source.flip(0))


RULES = [
    Allocation("empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    Resize("resize"),
    Sort("sort topk", gives_indices=True),
    Scatter("scatter"),
    IndexCopy("index_copy"),
    IndexPut("index_put", additive=True, reduces=True),
    Put("_index_put_impl", additive=True, reduces=True),
    Put("put"),
]
