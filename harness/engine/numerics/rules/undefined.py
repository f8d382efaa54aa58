"""Operators whose result torch leaves partly open.

Each says which elements, from the values of its operands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_private
from ..noise import unit_roundoff
from ..tensors import is_inexact_type, is_plain, tensors_in
from .base import Kind, OperatorCall, OpRule, Undefined
from .exact import Discontinuous
from .pointwise import Rounded

# By alternative. What changes between them is open.
POISONS = (0.0, float("nan"), 12345.0, -12345.0)


def poison(tensor: torch.Tensor, alternative: int, where: torch.Tensor | None = None) -> None:
    if is_inexact_type(tensor) or tensor.dtype == torch.bool:
        value = POISONS[alternative] if is_inexact_type(tensor) else alternative % 2
    else:  # Small ones still work as indices; the ends of the range flip any comparison.
        value = (0, 1, torch.iinfo(tensor.dtype).max, torch.iinfo(tensor.dtype).min)[alternative]
    if is_plain(tensor):
        tensor.fill_(value) if where is None else tensor.masked_fill_(where, value)


def order(size: int, alternative: int, device: torch.device) -> torch.Tensor:
    """Forwards, backwards, and from then on at random."""
    if alternative <= 2:
        return torch.arange(size, device=device).flip([0] * (alternative - 1))
    return torch.randperm(
        size, generator=torch.Generator().manual_seed(alternative), device="cpu"
    ).to(device)


class Allocation(OpRule):
    kind = Kind.EMPTY

    def kept(self, call: OperatorCall) -> int:
        """How many of the result's elements have a value already."""
        return 0

    def undefined(self, call: OperatorCall) -> Undefined | None:
        if torch.are_deterministic_algorithms_enabled() and torch_private.fills_new_memory():
            return None  # Torch documents that new memory then holds NaN, or the largest integer.
        kept = self.kept(call)

        def fill(result: torch.Tensor, alternative: int) -> None:
            if not kept or result.is_contiguous():
                poison(result.view(-1)[kept:] if kept else result, alternative)

        return Undefined("uninitialised memory", fill)

    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        fresh = self.undefined(call)
        result = super().run_in_float64(call, widened)
        if fresh:
            fresh.vary(result, 0)
        return result


class ResizeInPlace(Allocation):
    def kept(self, call: OperatorCall) -> int:
        return int(call.tensors[0].untyped_storage().nbytes() // call.tensors[0].element_size())


class Sort(Discontinuous):
    def undefined(self, call: OperatorCall) -> Undefined | None:
        bound = call.bound
        values = call.tensors[0]
        dim = call.bound.get("dim", -1)
        if bound.get("stable") or call.op.written or not values.dim() or values.shape[dim] < 2:
            return None
        ordered = values.sort(dim).values.movedim(dim, 0)
        descending = bound.get("largest", True) if "k" in bound else bound.get("descending", False)

        def reorder(result: Any, alternative: int) -> None:
            shuffle = order(values.shape[dim], alternative, values.device)
            found = values.index_select(dim, shuffle).sort(
                dim=dim, descending=descending, stable=True
            )
            result[0].copy_(found.values.narrow(dim, 0, result[0].shape[dim]))
            result[1].copy_(shuffle[found.indices].narrow(dim, 0, result[1].shape[dim]))

        return (
            Undefined("ties", reorder, bounded=True)
            if (ordered[1:] == ordered[:-1]).any()
            else None
        )


class Rank(Discontinuous):
    """Unlike max and min, these do not promise the first of several equal values."""

    def undefined(self, call: OperatorCall) -> Undefined | None:
        values = call.tensors[0]
        dim = call.bound.get("dim", -1)
        if "dim" not in call.op.arguments or call.op.written or not values.dim():
            return None
        ordered = values.sort(dim).values.movedim(dim, 0)

        def choose(result: Any, alternative: int) -> None:
            found, indices = (
                part if part.dim() == values.dim() else part.unsqueeze(dim) for part in result
            )
            shuffle = order(values.shape[dim], alternative, values.device)
            tied, first = (values == found).index_select(dim, shuffle).max(dim, keepdim=True)
            indices.copy_(torch.where(tied, shuffle[first], indices))

        return (
            Undefined("ties", choose, bounded=True) if (ordered[1:] == ordered[:-1]).any() else None
        )


@dataclass(frozen=True)
class Put(OpRule):
    """Exact, unless it accumulates.

    Then every order of writing gives the same sum, up to rounding.
    """

    source: str = "values"
    # Reads what the operator would write to. On a tensor of positions, that tells where each value
    # goes.
    read: Callable[[torch.Tensor, dict[str, Any]], torch.Tensor] = lambda tensor, bound: (
        torch.ops.aten.index(tensor, bound["indices"])
    )

    def kind_of(self, call: OperatorCall) -> Kind:
        return (
            Kind.COMPOUND
            if call.bound.get("accumulate") or call.bound.get("reduce")
            else Kind.EXACT
        )

    def undefined(self, call: OperatorCall) -> Undefined | None:
        target = call.tensors[0]
        source = call.bound.get(self.source)
        if (
            call.kind is not Kind.EXACT
            or source is None
            or source.numel() < 2
            or not all(map(is_plain, call.tensors))
        ):
            return None
        places = self.read(
            torch.arange(target.numel(), device=target.device).view(target.shape), call.bound
        )
        if self.source == "src":  # scatter ignores what lies beyond its index.
            source = source[tuple(slice(size) for size in places.shape)]
        values = (
            (source if source.numel() == places.numel() else source.expand(places.shape))
            .flatten()
            .to(target, copy=True)
        )
        places = places.flatten()
        if torch.equal(
            values, values.new_empty(target.numel()).index_put_((places,), values)[places]
        ):
            return None  # Duplicates that all write one value have one right answer.

        def rewrite(result: torch.Tensor, alternative: int) -> None:
            rank = order(len(places), alternative, places.device)
            # The largest wins, and the smallest.
            if alternative in (3, 4) and not values.is_complex():
                rank = values.argsort(descending=alternative == 4).argsort()
            best = rank.new_zeros(target.numel()).scatter_reduce_(0, places, rank, "amax")
            wins = best[places] == rank
            result.put_(places[wins], values[wins])

        return Undefined("duplicate indices with different values", rewrite, bounded=True)


class IndexCopy(Put):
    kind = Kind.EXACT


@dataclass(frozen=True)
class Cast(Rounded):
    source: str = "self"

    def step(self, call: OperatorCall, result: torch.Tensor) -> str | None:
        return None if is_inexact_type(result) else "integer cast"

    def undefined(self, call: OperatorCall) -> Undefined | None:
        """As in C++, where only a value whose whole part fits has a meaning."""
        source = call.bound[self.source]
        dtype = call.bound.get("dtype") or call.tensors[0].dtype
        floating = (
            isinstance(source, torch.Tensor) and source.is_floating_point() and is_plain(source)
        )
        if not floating or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return None
        whole = source.double().trunc()
        limits = torch.iinfo(dtype)
        unfit = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
        reason = "a cast of NaN, Inf or an out-of-range value to an integer"
        return (
            Undefined(reason, lambda result, n: poison(result, n, unfit.to(result.device)))
            if unfit.any()
            else None
        )


@dataclass(frozen=True)
class Solve(OpRule):
    matrix: str = "A"

    def undefined(self, call: OperatorCall) -> Undefined | None:
        """Singular means by LAPACK's rule for rank: within n roundings of a matrix that has no
        inverse.
        """
        given = call.bound[self.matrix]
        if not given.numel() or not given.isfinite().all():
            return None
        matrix = given.to(torch.complex128 if given.is_complex() else torch.float64)
        for dim in (-1, -2):  # Rows or columns that differ only in scale do no harm.
            matrix = matrix / matrix.abs().amax(dim, keepdim=True).clamp(min=1e-300)
        values = torch.linalg.svdvals(matrix)
        singular = values[..., -1] <= values[..., 0] * (
            2 * matrix.shape[-1] * unit_roundoff(given.dtype)
        )

        def spoil(result: object, alternative: int) -> None:
            solution = tensors_in(result)[0]
            # A batch of right-hand sides that are not matrices.
            vectors = solution.shape == given.shape[:-1]
            poison(
                solution, alternative, singular.view(*singular.shape, *[1] * (1 if vectors else 2))
            )

        return Undefined("a singular matrix", spoil, may_raise=True) if singular.any() else None


RULES = [
    Allocation("empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    ResizeInPlace("resize"),
    Sort("sort topk", gives_indices=True),
    Rank("kthvalue median nanmedian mode", gives_indices=True),
    Put("index_put _index_put_impl _unsafe_index_put", additive=True, reduces=True, atomic=True),
    Put(
        "scatter",
        atomic=True,
        source="src",
        read=lambda tensor, bound: tensor.gather(bound["dim"], bound["index"]),
    ),
    Put(
        "put", atomic=True, source="source", read=lambda tensor, bound: tensor.take(bound["index"])
    ),
    IndexCopy(
        "index_copy",
        source="source",
        read=lambda tensor, bound: tensor.index_select(bound["dim"], bound["index"]),
    ),
    Cast("_to_copy"),
    Cast("copy", source="src"),
    Solve("linalg_inv_ex _linalg_solve_ex"),
]
