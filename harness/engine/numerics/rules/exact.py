"""Operators that only move, select or compare values.

Every implementation must give the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..tensors import WIDEST, is_inexact_type
from .base import Kind, NoFloat64, OperatorCall, OpRule


class Exact(OpRule):
    kind = Kind.EXACT


class Joining(Exact):
    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        return call.op.func(**widened(True))  # Its operands may be of several dtypes.


class Constant(Exact):
    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        result = super().run_in_float64(call, widened)
        return result.to(WIDEST.get(result.dtype, result.dtype))


class View(Exact):
    def run_in_float64(
        self, call: OperatorCall, widened: Callable[[bool], dict[str, object]]
    ) -> Any:
        if "dtype" in call.bound and (
            call.tensors[0].is_floating_point() or call.bound["dtype"] in WIDEST
        ):
            raise NoFloat64("the program reinterprets the bits of a float")
        return super().run_in_float64(call, widened)


@dataclass(frozen=True)
class Discontinuous(Exact):
    """Exact, but rounding before it can flip its result."""

    in_floats: bool = False  # Its floating results jump as well; those of max and sort do not.

    def kind_of(self, call: OperatorCall) -> Kind:
        return Kind.POINTWISE if call.bound.get("decimals") else Kind.EXACT

    def step(self, call: OperatorCall, result: torch.Tensor) -> str | None:
        return call.op.name if self.in_floats or not is_inexact_type(result) else None


class ExactIfReal(Discontinuous):
    def kind_of(self, call: OperatorCall) -> Kind:
        return Kind.POINTWISE if any(tensor.is_complex() for tensor in call.tensors) else Kind.EXACT


RULES = [
    Discontinuous("eq ne lt le gt ge", compares=True),
    Discontinuous("ceil floor round trunc sign", in_floats=True),
    Discontinuous("argmax argmin max min", gives_indices=True),
    Discontinuous("signbit heaviside floor_divide bucketize searchsorted histc nonzero"),
    ExactIfReal("abs sgn"),
    Joining("cat stack"),
    Constant("lift_fresh"),
    View("view"),
    Exact("*unique*", decides=True),
    Exact(
        """*_copy neg relu relu6 threshold_backward hardtanh_backward maximum minimum fmax fmin amax
        amin aminmax cummax cummin clone contiguous index index_select gather take embedding flip
        roll rot90 repeat repeat_interleave tril triu masked_select masked_scatter slice_scatter
        select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward
        diagonal_backward diag_embed zeros ones zeros_like ones_like new_zeros new_ones zero eye
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
        max_unpool2d max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col pixel_shuffle
        pixel_unshuffle channel_shuffle isnan isinf isfinite isposinf isneginf isin any all equal
        allclose logical_and logical_or logical_not logical_xor count_nonzero copysign nextafter
        frac frexp fmod nan_to_num complex conj_physical _conj_physical _unsafe_view _unsafe_index
        unsafe_split unsafe_split_with_sizes _local_scalar_dense set detach hardshrink _to_dense
        _to_sparse record_stream is_same_size is_nonzero hash_tensor _assert_async
        _assert_tensor_metadata _nested_tensor_from_mask profiler::"""
    ),
]
