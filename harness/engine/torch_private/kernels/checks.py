"""Watching a hand-written kernel in Triton's interpreter: where it reads and writes, and the type
in which it sums.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from ....core.call import Args, Kwargs
from ....core.words import count
from .hooks import Hooks, hooked

BUILDER = interpreter.InterpreterBuilder
NARROW_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
PLAIN_ARGUMENTS = (
    bool,
    int,
    float,
    str,
    type(None),
    np.number,
    interpreter.tl.dtype,
    interpreter.tl.constexpr,
)


@dataclass(frozen=True)
class Extent:
    """The memory of one argument of a launch."""

    name: str
    start: int
    end: int
    shape: list[int]


@dataclass
class KernelChecks:
    launches: int = 0
    overrun: str | None = None  # The first, as what the candidate does.
    # The most terms that were added up, by 16-bit type.
    narrow_sums: dict[str, int] = field(default_factory=dict)
    kernel: Any = None
    # None where the kernel may reach memory that it was not given.
    extents: list[Extent] | None = None

    def begin_launch(self, executor: Any, args: Args, kwargs: Kwargs) -> None:
        self.launches += 1
        self.kernel = executor.fn
        given = {**dict(zip(executor.arg_names, args)), **kwargs}
        # A descriptor has its tensor.
        named = {name: getattr(value, "base", value) for name, value in given.items()}
        tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
        others = [
            value
            for name, value in named.items()
            if name not in tensors and name not in executor.constexprs
        ]
        is_known = tensors and all(isinstance(value, PLAIN_ARGUMENTS) for value in others)
        self.extents = (
            [extent_of(name, tensor) for name, tensor in tensors.items()] if is_known else None
        )

    def within_bounds(self, pointers: Any, mask: Any, verb: str) -> Any:
        """The mask without the places that lie outside every argument, so that no other memory is
        touched.
        """
        if self.extents is None:
            return mask
        addresses = pointers.data
        outside = mask_of(mask, pointers)
        for extent in self.extents:
            outside &= (addresses < extent.start) | (addresses >= extent.end)
        if not outside.any():
            return mask
        self.overrun = self.overrun or self.describe(addresses[outside], verb)
        return interpreter.TensorHandle(
            np.asarray(mask_of(mask, pointers) & ~outside), interpreter.tl.int1
        )

    def describe(self, addresses: Any, verb: str) -> str:
        assert self.extents
        first = int(addresses.min())
        nearest = min(
            self.extents, key=lambda extent: max(extent.start - first, first - extent.end)
        )
        side = "before the start" if first < nearest.start else "past the end"
        place = f"in the kernel {self.kernel.__name__}, on line {self.current_line()}"
        amount = count(len(np.unique(addresses)), "element")
        return (
            f"{verb} {amount} {side} of {nearest.name}, which has shape {nearest.shape}. "
            f"That is {place}"
        )

    def current_line(self) -> int:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename != self.kernel.__code__.co_filename:
            frame = frame.f_back
        return int(frame.f_lineno)

    def note_terms(self, result: Any, terms: int) -> None:
        if dtype := NARROW_TYPES.get(result.dtype.scalar.name):
            self.narrow_sums[dtype] = max(self.narrow_sums.get(dtype, 0), terms)

    def note_cast(self, result: Any) -> Any:
        if result.dtype.scalar.name in NARROW_TYPES:
            result.attr["roundings"] = roundings = roundings_of(result)
            roundings[self.current_line()] += 1
            self.note_terms(result, max(roundings.values()))
        return result

    def note_sum(self, result: Any, terms: int) -> Any:
        if result.dtype.scalar.name in NARROW_TYPES:
            result.attr["terms"] = terms
        self.note_terms(result, terms)
        return result


def mask_of(mask: Any, pointers: Any) -> Any:
    return np.broadcast_to(np.asarray(mask.data), pointers.data.shape).astype(bool)


def extent_of(name: str, tensor: torch.Tensor) -> Extent:
    storage = tensor.untyped_storage()
    return Extent(
        name, storage.data_ptr(), storage.data_ptr() + storage.nbytes(), list(tensor.shape)
    )


def terms_of(handle: Any) -> int:
    return int(handle.attr.get("terms", 1))


def roundings_of(*handles: Any) -> collections.Counter[int]:
    """Counts, by line of the kernel, how often that has cast these values to a 16-bit type.

    In a loop it is an accumulator.
    """
    found = collections.Counter[int]()
    for handle in handles:
        found |= handle.attr.get("roundings", collections.Counter())
    return found


def derived_from(result: Any, *operands: Any) -> Any:
    if any("roundings" in operand.attr for operand in operands):
        result.attr["roundings"] = roundings_of(*operands)
    return result


def memory_hooks(checks: KernelChecks) -> Hooks:
    def launch(real: Any, executor: object, *given: object) -> object:
        arguments = real(executor, *given)
        checks.begin_launch(executor, *arguments)
        return arguments

    def load(
        real: Any, builder: object, pointers: object, mask: object, *rest: object, **named: object
    ) -> object:
        return real(
            builder, pointers, checks.within_bounds(pointers, mask, "reads"), *rest, **named
        )

    def store(
        real: Any,
        builder: object,
        pointers: object,
        value: object,
        mask: Any,
        *rest: Any,
        **named: Any,
    ) -> Any:
        return real(
            builder, pointers, value, checks.within_bounds(pointers, mask, "writes"), *rest, **named
        )

    def atomic(
        real: Any, builder: object, kind: object, pointers: object, value: object, *rest: object
    ) -> object:
        return real(
            builder,
            kind,
            pointers,
            value,
            checks.within_bounds(pointers, rest[0], "writes"),
            *rest[1:],
        )

    def make_pointer(real: Any, *given: object) -> object:
        checks.extents = None
        return real(*given)

    return {
        (interpreter.GridExecutor, "_init_args_hst"): launch,
        (BUILDER, "create_masked_load"): load,
        (BUILDER, "create_masked_store"): store,
        (BUILDER, "create_atomic_rmw"): atomic,
        (BUILDER, "create_int_to_ptr"): make_pointer,
    }


def sum_hooks(checks: KernelChecks) -> Hooks:
    def add(real: Any, builder: object, left: object, right: object) -> object:
        total = derived_from(real(builder, left, right), left, right)
        return checks.note_sum(total, terms_of(left) + terms_of(right))

    def multiply(real: Any, builder: object, left: object, right: object) -> object:
        """A running sum may be scaled between its steps, as in an online softmax."""
        product = derived_from(real(builder, left, right), left, right)
        return checks.note_sum(product, max(terms_of(left), terms_of(right)))

    def convert(real: Any, builder: object, source: Any, *rest: object) -> object:
        return checks.note_cast(derived_from(real(builder, source, *rest), source))

    def dot(
        real: Any, builder: object, left: Any, right: object, start: object, *rest: object
    ) -> object:
        total = derived_from(real(builder, left, right, start, *rest), start)
        return checks.note_sum(total, left.data.shape[-1] + terms_of(start))

    def reduce(real: Any, operation: Any, inputs: Any) -> object:
        results = real(operation, inputs)
        if operation.combine_fn is interpreter.tl.standard._sum_combine:
            checks.note_sum(
                inputs[0].handle.clone(), inputs[0].handle.data.size * terms_of(inputs[0].handle)
            )
        return results

    return {
        (BUILDER, "create_fadd"): add,
        (BUILDER, "create_fmul"): multiply,
        (BUILDER, "cast_impl"): convert,
        (BUILDER, "create_dot"): dot,
        (interpreter.ReduceOps, "apply_impl"): reduce,
        (interpreter.ScanOps, "apply_impl"): reduce,
    }


@contextlib.contextmanager
def checked_kernels() -> Iterator[KernelChecks]:
    checks = KernelChecks()
    with hooked(memory_hooks(checks), sum_hooks(checks)):
        yield checks
