"""Sums of products, which are the operators that TF32 and the other precision settings govern."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ....core import policy
from ..noise import unit_roundoff
from ..tensors import HALVES
from .base import OperatorCall, OpRule


class Product(OpRule):
    def reduced(self, call: OperatorCall) -> float:
        return call.precision.matmul

    def cut(self, call: OperatorCall, dtype: torch.dtype) -> float:
        if dtype in HALVES:
            return unit_roundoff(dtype) if call.precision.folds_weights else 0.0
        # Both operands are cut, by truncation on some hardware, but only one is shaken.
        return 2 * self.reduced(call) if dtype == torch.float32 else 0.0

    def coherent_error(self, call: OperatorCall, operand: torch.Tensor) -> float:
        return 0.0  # Each term has two factors, so equal values in one do not make equal terms.


@dataclass(frozen=True)
class Matmul(Product):
    additive: bool = True
    adds_self: bool = False

    def addend(self, call: OperatorCall) -> torch.Tensor | None:
        return call.bound["self"] if self.adds_self and call.bound.get("beta", 1) else None

    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        left = next(
            call.bound[key]
            for key in ("mat1", "batch1", "mat", "self", "input")
            if key in call.bound
        )
        return int(left.shape[-1])

    def narrow_sums(self, call: OperatorCall, dtype: torch.dtype) -> int:
        if dtype in call.precision.narrow_accumulators:
            # Tensor cores round once for 8 or 16 terms, but cuBLAS does not always use them.
            return call.length
        splits = min(call.length // policy.FEWEST_TERMS_PER_SPLIT, policy.MOST_SPLITS)
        return splits if dtype in call.precision.split_sums and splits > 1 else 0

    def keeps_dtype(self, call: OperatorCall) -> bool:
        # Asking would be slow: many CPUs emulate 16-bit products.
        return "out_dtype" not in call.bound

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        factors = [
            tensor for tensor in call.operands if tensor is not self.addend(call)
        ] or call.operands
        # Either gives the same effect.
        return [min(factors, key=torch.Tensor.numel)] if factors else []

    def broadcast(self, addend: torch.Tensor, dims: int) -> torch.Tensor:
        return addend

    def errs_locally(self, call: OperatorCall, nominal: torch.dtype) -> bool:
        return self.addend(call) is None or nominal not in HALVES

    def result_error(
        self, call: OperatorCall, error: torch.Tensor, unit: float, nominal: torch.dtype
    ) -> torch.Tensor:
        if (addend := self.addend(call)) is None or nominal not in HALVES:
            return error
        # The product may be rounded before the bias is added, and where the two cancel it is as
        # large as the bias.
        size = self.broadcast(addend, error.dim()).abs().to(error.dtype)
        return error.add_(size, alpha=unit_roundoff(nominal) * policy.CUT_ERROR)


class ScaledMatmul(Matmul):
    """Products of float8 values are exact in float32, so only their sum errs.

    The operands are too coarse to shake.
    """

    def keeps_dtype(self, call: OperatorCall) -> bool:
        return False

    def is_exact(self, call: OperatorCall) -> bool:
        return False

    def errs_locally(self, call: OperatorCall, nominal: torch.dtype) -> bool:
        return False

    def addend(self, call: OperatorCall) -> torch.Tensor | None:
        return call.bound.get("bias")

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        return []

    def result_error(
        self, call: OperatorCall, error: torch.Tensor, unit: float, nominal: torch.dtype
    ) -> torch.Tensor:
        # A sum that cancels errs as the typical one does. NVIDIA's float8 tensor cores keep 14 bits
        # of it.
        typical = error.nan_to_num(0.0, 0.0, 0.0).mean() * (2.0**-14 / unit if error.is_cuda else 1)
        return super().result_error(call, error.add_(typical), unit, nominal)

    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        left, right, *scales = (
            call.bound[key].double() for key in ("self", "mat2", "scale_a", "scale_b")
        )
        bias = call.bound.get("bias")
        return (left * scales[0]) @ (right * scales[1]) + (0 if bias is None else bias.double())


class Convolution(Matmul):
    def reduced(self, call: OperatorCall) -> float:
        return call.precision.conv

    def narrow_sums(self, call: OperatorCall, dtype: torch.dtype) -> int:
        """The gradient of a convolution's input is a transposed convolution."""
        is_transposed = bool(call.bound.get("transposed")) != call.backward
        places = math.prod(call.bound["weight"].shape[2:])
        return places if is_transposed and dtype in call.precision.conv_sums and places > 1 else 0

    def addend(self, call: OperatorCall) -> torch.Tensor | None:
        return call.bound.get("bias")

    def broadcast(self, addend: torch.Tensor, dims: int) -> torch.Tensor:
        return addend.view(-1, *[1] * (dims - 2))

    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        weight = call.bound["weight"]
        forward = weight.numel() // weight.shape[1 if call.bound.get("transposed") else 0]
        # The weight's gradient sums over the batch and the image.
        return int(max(forward, first.numel() // first.shape[1]) if call.backward else forward)

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        """Only the incoming gradient is a factor of all three results of the backward pass."""
        return call.operands[:1] if call.backward else super().shaken_operands(call)


class Attention(Product):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        return (
            int(max(call.bound["key"].shape[-2:]))
            if "key" in call.bound
            else super().terms(call, first)
        )

    def cut(self, call: OperatorCall, dtype: torch.dtype) -> float:
        """It keeps its scores and weights in the narrow type."""
        return unit_roundoff(dtype) if dtype in HALVES else super().cut(call, dtype)

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        if not call.backward:
            return super().shaken_operands(call)
        # It works the scores out again, and they have to be those that the saved logsumexp came
        # from.
        scoring = [call.bound.get(name) for name in ("query", "key", "logsumexp")]
        return [tensor for tensor in call.operands if not any(tensor is kept for kept in scoring)]


class FusedAttention(Attention):
    def saves_for_backward(self, call: OperatorCall) -> bool:
        differentiated = any(tensor.requires_grad for tensor in call.operands)
        return differentiated and not call.backward and not call.bound.get("dropout_p")


RULES = [
    Matmul("mm bmm mv dot vdot linear matmul"),
    Matmul("addmm baddbmm addbmm addmv _addmm_activation", adds_self=True),
    ScaledMatmul("_scaled_mm"),
    Convolution("convolution _convolution convolution_backward"),
    FusedAttention("_scaled_dot_product*"),
    FusedAttention("_scaled_dot_product_cudnn_attention*", narrow_only=True),
    Attention("*attention*"),
    Attention("_cudnn_attention*", narrow_only=True),
]
