"""OpRule, which holds all that we know of a family of operators, and its answers for one that we
know nothing of.

Errors are standard deviations. `u` is the unit roundoff: half the gap between 1 and the next
number.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ....core import policy
from ....core.call import Args, Kwargs
from ..noise import unit_roundoff
from ..precision import Precision
from ..tensors import HALVES, is_inexact_type, tensors_in

SAMPLE = 64  # Elements looked at before a whole tensor is.
OVERWRITING = ("bernoulli", "normal", "uniform", "random", "exponential", "fill", "zero", "copy")
UNPERTURBED = ("attn_mask", "attn_bias", "mask", "running_mean", "running_var")


class NoFloat64(NotImplementedError):
    """In float64 the program would mean something else."""


class Kind(enum.Enum):
    EXACT = "moves, selects or compares values"
    EMPTY = "allocates without writing"
    RANDOM = "draws random numbers"
    ROUNDED = "is one correctly rounded step, so it errs only where its result does not fit"
    POINTWISE = "approximates a function of each element"
    COMPOUND = "accumulates terms, by an algorithm that is taken to be backward stable"


@dataclass(frozen=True)
class Operator:
    func: Any
    name: str  # Without its namespace and its in-place or foreach marks.
    rule: OpRule
    arguments: tuple[str, ...]
    written: frozenset[str]
    foreach: bool


@dataclass(frozen=True)
class Undefined:
    """A part of one call's result that torch leaves open."""

    reason: str
    vary: Callable[
        [Any, int], object
    ]  # Overwrites that part of the result with another outcome. Alternatives count from 1.
    bounded: bool = False  # Only what some alternative gives is permitted. Otherwise anything is.
    may_raise: bool = False


class OperatorCall:
    """One call of one operator."""

    def __init__(self, op: Operator, args: Args, kwargs: Kwargs, precision: Precision) -> None:
        self.op = op
        self.rule = op.rule
        self.precision = precision
        self.bound: dict[str, Any] = {**dict(zip(op.arguments, args)), **kwargs}
        self.tensors = tensors_in(list(self.bound.values()))
        self.backward = "backward" in op.name
        self.kind = op.rule.kind_of(self)

    @functools.cached_property
    def operands(self) -> list[torch.Tensor]:
        """The floating tensors that arithmetic is done on."""
        given = [value for name, value in self.bound.items() if name not in UNPERTURBED]
        return [tensor for tensor in tensors_in(given) if is_inexact_type(tensor)]

    @functools.cached_property
    def mutated(self) -> list[torch.Tensor]:
        return tensors_in([self.bound.get(name) for name in sorted(self.rule.written(self))])

    @functools.cached_property
    def length(self) -> int:
        """About how many terms are accumulated into one result."""
        first = (
            next(filter(is_inexact_type, self.tensors), None)
            if self.kind is Kind.COMPOUND
            else None
        )
        return int(self.rule.terms(self, first)) if first is not None and first.numel() else 1

    @property
    def growth(self) -> float:
        return 1 + policy.SUM_GROWTH * math.sqrt(min(self.length, policy.LONGEST_GROWTH))

    @functools.cached_property
    def roundoffs(self) -> float:
        """The relative error of a result, in u."""
        if self.length <= 1:
            return 1.0 if self.kind is Kind.ROUNDED else policy.FUNCTION_ERROR
        # Equal terms round the same way again and again, so their error grows with the chain, not
        # its root.
        drifts = self.length > SAMPLE and all(map(repetitive, self.operands))
        return self.growth + (
            min(self.length / policy.VECTOR_LANES, policy.LONGEST_CHAIN) / 16 if drifts else 0.0
        )


@functools.lru_cache(maxsize=1024)
def sample_places(elements: int, device: torch.device) -> torch.Tensor:
    count = min(SAMPLE, elements)
    return torch.arange(count, device=device) * (elements // max(count, 1))


def sample(tensor: torch.Tensor) -> list[float]:
    values: list[float] = tensor.take(sample_places(tensor.numel(), tensor.device)).tolist()
    return values


def whole_numbers(tensor: torch.Tensor) -> bool:
    return (
        not tensor.is_complex()
        and all(value % 1 == 0 for value in sample(tensor))
        and not tensor.frac().any()
    )


def repetitive(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and len(set(sample(tensor))) <= SAMPLE // 8


def has_runs(tensor: torch.Tensor) -> bool:
    """Whether neighbours along some dimension are mostly equal, as in the gradient of a mean.

    Zeros add no error.
    """
    for dim in (
        dim for dim, size in enumerate(tensor.shape) if size > 1 and not tensor.is_complex()
    ):
        pairs = zip(sample(tensor.select(dim, 0)), sample(tensor.select(dim, 1)))
        equal = [left == right for left, right in pairs if left and right]
        if 2 * sum(equal) > len(equal):
            return True
    return False


@dataclass(frozen=True)
class OpRule:
    """An entry gives the names and traits; a family that needs more overrides methods."""

    names: str = ""  # Separated by spaces. * matches anything.
    opaque: bool = False  # Not torch's own, so it is called only as the program calls it.
    # Its kernel takes 16-bit operands only, and may misread wider ones without an error.
    narrow_only: bool = False
    reduces: bool = False  # With no `dim`, over the whole operand.
    additive: bool = False  # Free of error on whole numbers, in any order.
    cancels: bool = False  # Its formula adds terms as large as its first operand, which may cancel.
    # It takes exp of a rounded value, whose error is magnified by that value.
    exponential: bool = False
    # No implementation leaves [-1, 1], and what follows may rely on that.
    at_most_one: bool = False
    compares: bool = False  # It rounds a constant to the tensor's type first.
    decides: bool = False  # Its result's shape depends on the values.
    gives_indices: bool = False
    atomic: bool = False  # A GPU adds its terms into memory one by one.
    kind: ClassVar[Kind] = Kind.COMPOUND

    def kind_of(self, call: OperatorCall) -> Kind:
        return self.kind

    def written(self, call: OperatorCall) -> frozenset[str]:
        return call.op.written

    def step(self, call: OperatorCall, result: torch.Tensor) -> str | None:
        """The name of the discontinuity that lies between floating operands and this result, if one
        does.
        """
        return None

    def undefined(self, call: OperatorCall) -> Undefined | None:
        """Found from the operands' values, before the operator runs."""
        return None

    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        """Goes by the names that torch's schemas use for what is summed over."""
        if "kernel_size" in call.bound:
            return int(math.prod(call.bound["kernel_size"]))
        for key in ("index", "indices"):
            if indices := [index for index in tensors_in(call.bound.get(key)) if index.numel()]:
                return int(indices[0].unique(return_counts=True)[1].max())
        dims = [dim] if isinstance(dim := call.bound.get("dim"), int) else dim
        if dims and first.dim():
            return int(math.prod(first.shape[dim] for dim in dims))
        whole = (
            self.reduces
            or "dim" in call.op.arguments
            or call.bound.get("reduction", "reduction" in call.op.arguments)
        )
        return int(first.numel() if whole else max(first.shape, default=1))

    def collisions(self, call: OperatorCall) -> int:
        """The most terms that an atomic operator adds into one element."""
        return call.length

    def narrow_sums(self, call: OperatorCall, dtype: torch.dtype) -> int:
        """How many partial sums of one result are rounded to this 16-bit type, and not kept in
        float32.
        """
        adds = (
            self.atomic
            and call.precision.atomics
            and call.kind is Kind.COMPOUND
            and dtype in HALVES
        )
        count = self.collisions(call) if adds else 0
        return count if count > 1 else 0

    def narrow_error(self, call: OperatorCall, dtype: torch.dtype) -> float:
        """Relative to each term, for terms that cancel, and also to the result, for those that do
        not.
        """
        count = self.narrow_sums(call, dtype)
        return unit_roundoff(dtype) * policy.SUM_GROWTH * math.sqrt(count) if count else 0.0

    def is_exact(self, call: OperatorCall) -> bool:
        """Whether no partial sum can leave the whole numbers that the accumulator holds: 2^24, or
        2^53.
        """
        if not self.additive or not all(map(whole_numbers, call.operands)):
            return False
        if any(call.bound.get(name, 1) != 1 for name in ("alpha", "beta")):
            return False
        largest = math.prod(
            max(1.0, float(tensor.abs().max())) for tensor in call.operands if tensor.numel()
        )
        limit: float = (
            2**53 if all(tensor.dtype == torch.float64 for tensor in call.operands) else 2**24
        )
        limit = min(
            [
                limit,
                *(
                    1 / unit_roundoff(t.dtype)
                    for t in call.operands
                    if self.narrow_sums(call, t.dtype)
                ),
            ]
        )
        # Operands cut to bfloat16 keep whole numbers up to 256.
        return largest * call.length <= limit and (
            largest <= 256 or not self.cut(call, torch.float32)
        )

    def cut(self, call: OperatorCall, dtype: torch.dtype) -> float:
        """The roundoff to which a precision setting lets operands be cut before they are used."""
        return 0.0

    def keeps_dtype(self, call: OperatorCall) -> bool:
        """Whether the results are known to have the first operand's dtype, so that eager need not
        be asked.
        """
        return False

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        """A backward stable algorithm gives the exact answer for operands that are slightly off."""
        shaken = call.kind is Kind.COMPOUND and not self.opaque
        return [tensor for tensor in call.operands if shaken and tensor.element_size() > 1]

    def saves_for_backward(self, call: OperatorCall) -> bool:
        """Whether the second result must come from the operands as they are, since a backward pass
        pairs them.
        """
        return False

    def operand_error(self, call: OperatorCall, dtype: torch.dtype) -> float:
        """Relative. Narrow operators accumulate in float32."""
        working = unit_roundoff(torch.float32 if dtype.itemsize <= 2 else dtype)
        return (
            working * call.growth
            + policy.CUT_ERROR * self.cut(call, dtype)
            + self.narrow_error(call, dtype)
        )

    def coherent_error(self, call: OperatorCall, operand: torch.Tensor) -> float:
        """Relative, and the same for equal values: adding one term many times errs the same way
        each time.
        """
        if (
            not 2 * policy.VECTOR_LANES <= call.length <= operand.numel()
            or operand.dtype in HALVES
            or not has_runs(operand)
        ):
            return 0.0
        return (
            unit_roundoff(operand.dtype)
            * min(call.length, policy.LONGEST_CHAIN)
            / policy.VECTOR_LANES
        )

    def errs_locally(self, call: OperatorCall, nominal: torch.dtype) -> bool:
        """Whether an element's error can be found without its place or its neighbours, and so in
        blocks.
        """
        return (
            type(self).group_error is OpRule.group_error
            and type(self).result_error is OpRule.result_error
        )

    def overwrites(self, call: OperatorCall) -> torch.Tensor | None:
        """The tensor that it writes all of, without reading it."""
        return (
            call.tensors[0] if call.op.written == {"self"} and call.op.name in OVERWRITING else None
        )

    def group_error(
        self, call: OperatorCall, result: torch.Tensor
    ) -> tuple[torch.Tensor, list[int]] | None:
        """An error that moves whole groups of elements one way: its sizes,
        and the groups' shape.
        """
        return None

    def scale(
        self, call: OperatorCall, size: torch.Tensor, first: torch.Tensor | None
    ) -> torch.Tensor:
        """What each element's error is proportional to, given the result's size, which may be
        overwritten.
        """
        if self.exponential:  # exp(x(1 + e)) errs by xe, and x is the result's logarithm.
            size = size.mul_(
                size.clamp(min=1e-38).log_().abs_().mul_(policy.CUT_ERROR / call.roundoffs).add_(1)
            )
        return (
            size.add_(first.abs()) if first is not None and call.kind is not Kind.ROUNDED else size
        )

    def result_error(
        self, call: OperatorCall, error: torch.Tensor, unit: float, nominal: torch.dtype
    ) -> torch.Tensor:
        """Add what is not proportional to the result, which is computed at `unit` and destined for
        `nominal`.
        """
        return error

    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        """`widened` gives the arguments with dtypes widened, and with tensors too if asked."""
        if self.narrow_only:
            raise NoFloat64(f"{call.op.name} has no kernel for float64")
        return call.op.func(**widened(self.kind is not Kind.EXACT))
