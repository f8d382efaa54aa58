"""Rounding at random within an interpreted kernel, as a replay does for torch's operators."""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from ....core import policy
from ..triton_interpreter import Handle, cast, values
from .checks import BUILDER
from .hooks import Hooks

ROUNDED = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ROUNDED |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide)
FUNCTIONS = (np.exp, np.exp2, np.log, np.log2, np.sin, np.cos, np.sqrt)
UNIT = 2.0**-24  # Of float32, in which a GPU computes functions and sums.


class RoundingErrors(Protocol):
    def round(
        self, exact: torch.Tensor, dtype: torch.dtype, width: float = 1.0
    ) -> torch.Tensor: ...
    def shake(self, values: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor: ...


def is_rounded(handle: Any) -> bool:
    return handle.dtype.scalar.name in ROUNDED


def exact(handle: Any) -> torch.Tensor:
    wide: torch.Tensor = values(handle).double()
    return wide


def error_of_sum(squares: torch.Tensor, total: torch.Tensor, terms: int) -> torch.Tensor:
    """Each level of a tree of additions rounds about as much as the terms or their total would."""
    levels = math.log2(max(terms, 2))
    return (levels * (squares + total.square())).sqrt() * policy.CUT_ERROR * UNIT


class RandomRounding:
    """Each hook takes the real method first."""

    def __init__(self, noise: RoundingErrors) -> None:
        self.noise = noise

    def rounded(self, wide: torch.Tensor, like: Any) -> Any:
        """The result `like`, with other errors."""
        dtype = ROUNDED[like.dtype.scalar.name]
        width = policy.FLOAT32_NOISE_WIDTH if dtype == torch.float32 else 1.0
        own = exact(like)
        moved = self.noise.round(wide.expand(own.shape).contiguous(), dtype, width).double()
        kept = torch.where(own.isfinite() & moved.isfinite(), moved, own)
        return cast(None, Handle(kept.numpy(), tl.float64), like.dtype)

    def convert(
        self, real: Any, builder: object, source: Any, to: Any, rounding: object = None
    ) -> object:
        result = real(builder, source, to, rounding)
        is_narrowed = (
            source.dtype.is_floating()
            and to.scalar.primitive_bitwidth < source.dtype.primitive_bitwidth
        )
        is_to_nearest = "RTZ" not in str(rounding)
        return (
            self.rounded(exact(source), result)
            if is_narrowed and is_rounded(result) and is_to_nearest
            else result
        )

    def binary(
        self, real: Any, builder: object, left: object, right: object, operation: Any
    ) -> object:
        result = real(builder, left, right, operation)
        if operation not in ARITHMETIC or not is_rounded(result):
            return result
        return self.rounded(
            torch.as_tensor(operation(exact(left).numpy(), exact(right).numpy())), result
        )

    def function(self, real: Any, *args: object) -> object:
        result = real(*args)
        if not is_rounded(result):
            return result
        own = exact(result)
        return self.rounded(self.noise.shake(own, own.abs() * policy.FUNCTION_ERROR * UNIT), result)

    def unary(self, real: Any, builder: object, operand: object, operation: Any) -> object:
        if operation in FUNCTIONS:
            return self.function(real, builder, operand, operation)
        return real(builder, operand, operation)

    def fma(self, real: Any, builder: object, left: object, right: object, term: object) -> object:
        result = real(builder, left, right, term)
        return (
            self.rounded(exact(left) * exact(right) + exact(term), result)
            if is_rounded(result)
            else result
        )

    def dot(
        self, real: Any, builder: object, left: Any, right: object, start: object, *rest: object
    ) -> object:
        result = real(builder, left, right, start, *rest)
        if not is_rounded(result):
            return result
        total = exact(left) @ exact(right) + exact(start)
        squares = exact(left).square() @ exact(right).square()
        return self.rounded(
            self.noise.shake(total, error_of_sum(squares, total, left.data.shape[-1])), result
        )

    def reduce(self, real: Any, operation: Any, inputs: Any) -> object:
        result = real(operation, inputs)
        if operation.combine_fn is not tl.standard._sum_combine or inputs[0].dtype.name != "fp32":
            return result
        terms = exact(inputs[0].handle)
        total = exact(result.handle)
        squares = terms.square().sum(operation.axis).reshape(total.shape)
        deviation = error_of_sum(squares, total, terms.numel() // total.numel())
        return tl.tensor(
            self.rounded(self.noise.shake(total, deviation), result.handle), result.type
        )

    def hooks(self) -> Hooks:
        return {
            **{(BUILDER, name): self.convert for name in ("cast_impl", "create_fp_to_fp")},
            **{(BUILDER, name): self.function for name in ("create_erf", "create_rsqrt")},
            (BUILDER, "binary_op"): self.binary,
            (BUILDER, "unary_op"): self.unary,
            (BUILDER, "create_fma"): self.fma,
            (BUILDER, "create_dot"): self.dot,
            (interpreter.ReduceOps, "apply_impl"): self.reduce,
        }
