"""Watching a hand-written kernel in Triton's interpreter: where it reads and writes, and the type in which it sums."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from ..core.words import count

BUILDER = interpreter.InterpreterBuilder
Hooks = dict[tuple[object, str], Callable[..., object]]  # By method. Each takes the real one first.
NARROW_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
PLAIN_ARGUMENTS = (bool, int, float, str, type(None), np.number, interpreter.tl.dtype, interpreter.tl.constexpr)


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
    narrow_sums: dict[str, int] = field(default_factory=dict)  # The most terms that were added up, by 16-bit type.
    kernel: Any = None
    extents: list[Extent] | None = None  # None where the kernel may reach memory that it was not given.

    def begin_launch(self, executor: Any, args: list[object], kwargs: dict[str, object]) -> None:
        self.launches += 1
        self.kernel = executor.fn
        named = {**dict(zip(executor.arg_names, args)), **kwargs}
        tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
        others = [value for name, value in named.items() if name not in tensors and name not in executor.constexprs]
        is_known = tensors and all(isinstance(value, PLAIN_ARGUMENTS) for value in others)
        self.extents = [extent_of(name, tensor) for name, tensor in tensors.items()] if is_known else None

    def within_bounds(self, pointers: Any, mask: Any, verb: str) -> Any:
        """The mask without the places that lie outside every argument, so that no other memory is touched."""
        if self.extents is None:
            return mask
        addresses = pointers.data
        outside = np.broadcast_to(mask.data, addresses.shape).astype(bool)
        for extent in self.extents:
            outside &= (addresses < extent.start) | (addresses >= extent.end)
        if not outside.any():
            return mask
        self.overrun = self.overrun or self.describe(addresses[outside], verb)
        return interpreter.TensorHandle(np.asarray(mask.data.astype(bool) & ~outside), mask.dtype)

    def describe(self, addresses: Any, verb: str) -> str:
        assert self.extents
        first = int(addresses.min())
        nearest = min(self.extents, key=lambda extent: max(extent.start - first, first - extent.end))
        side = "before the start" if first < nearest.start else "past the end"
        place = f"in the kernel {self.kernel.__name__}, on line {self.current_line()}"
        amount = count(len(np.unique(addresses)), "element")
        return f"{verb} {amount} {side} of {nearest.name}, which has shape {nearest.shape}. That is {place}"

    def current_line(self) -> int:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename != self.kernel.__code__.co_filename:
            frame = frame.f_back
        return int(frame.f_lineno)

    def note_sum(self, result: Any, terms: int) -> Any:
        if dtype := NARROW_TYPES.get(result.dtype.scalar.name):
            result.attr["terms"] = terms
            self.narrow_sums[dtype] = max(self.narrow_sums.get(dtype, 0), terms)
        return result


def extent_of(name: str, tensor: torch.Tensor) -> Extent:
    storage = tensor.untyped_storage()
    return Extent(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes(), list(tensor.shape))


def terms_of(handle: Any) -> int:
    return int(handle.attr.get("terms", 1))


def memory_hooks(checks: KernelChecks) -> Hooks:
    def launch(real: Any, executor: object, *given: object) -> object:
        arguments = real(executor, *given)
        checks.begin_launch(executor, *arguments)
        return arguments

    def load(real: Any, builder: object, pointers: object, mask: object, *rest: object) -> object:
        return real(builder, pointers, checks.within_bounds(pointers, mask, "reads"), *rest)

    def store(real: Any, builder: object, pointers: object, value: object, mask: object, *rest: object) -> object:
        return real(builder, pointers, value, checks.within_bounds(pointers, mask, "writes"), *rest)

    def atomic(real: Any, builder: object, kind: object, pointers: object, value: object, *rest: object) -> object:
        return real(builder, kind, pointers, value, checks.within_bounds(pointers, rest[0], "writes"), *rest[1:])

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
        return checks.note_sum(real(builder, left, right), terms_of(left) + terms_of(right))

    def dot(real: Any, builder: object, left: Any, right: object, total: object, *rest: object) -> object:
        return checks.note_sum(real(builder, left, right, total, *rest), left.data.shape[-1] + terms_of(total))

    def reduce(real: Any, operation: Any, inputs: Any) -> object:
        results = real(operation, inputs)
        if operation.combine_fn is interpreter.tl.standard._sum_combine:
            checks.note_sum(inputs[0].handle.clone(), inputs[0].handle.data.size * terms_of(inputs[0].handle))
        return results

    return {
        (BUILDER, "create_fadd"): add,
        (BUILDER, "create_dot"): dot,
        (interpreter.ReduceOps, "apply_impl"): reduce,
        (interpreter.ScanOps, "apply_impl"): reduce,
    }


def around(real: object, hook: Callable[..., object]) -> Callable[..., object]:
    return lambda *args: hook(real, *args)


@contextlib.contextmanager
def checked_kernels() -> Iterator[KernelChecks]:
    checks = KernelChecks()
    with contextlib.ExitStack() as stack:
        for (owner, name), hook in {**memory_hooks(checks), **sum_hooks(checks)}.items():
            stack.enter_context(mock.patch.object(owner, name, around(getattr(owner, name), hook)))
        yield checks
