"""Operators on each element alone: arithmetic, which is correctly rounded, and functions, which are
approximated.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from .base import Kind, OperatorCall, OpRule


class Pointwise(OpRule):
    kind = Kind.POINTWISE


class Absolute(Pointwise):
    """Accurate in absolute terms only: torch's vectorised erf, and formulas that add to a constant
    near 1.
    """

    def scale(
        self, call: OperatorCall, size: torch.Tensor, first: torch.Tensor | None
    ) -> torch.Tensor:
        return size.add_(1)


class Roots(Pointwise):
    """Its formula rounds a shifted or scaled operand, which moves each root.

    Near one, that is all of the error.
    """

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        return call.operands


class Linspace(Pointwise):
    def errs_locally(self, call: OperatorCall, nominal: torch.dtype) -> bool:
        return False

    def scale(
        self, call: OperatorCall, size: torch.Tensor, first: torch.Tensor | None
    ) -> torch.Tensor:
        return size.add_(size.max())  # Each value is an end plus a multiple of the step.


class Arange(Pointwise):
    def kind_of(self, call: OperatorCall) -> Kind:
        whole = all(float(call.bound.get(key, 0)).is_integer() for key in ("start", "step"))
        return Kind.ROUNDED if whole else Kind.POINTWISE


class Division(Pointwise):
    """It may become a multiplication by a rounded reciprocal,
    which only a power of two survives.
    """

    def kind_of(self, call: OperatorCall) -> Kind:
        if mode := call.bound.get("rounding_mode"):
            # Eager rounds the quotient before it truncates, but finds the floor from the exact
            # remainder.
            return Kind.ROUNDED if mode == "trunc" else Kind.EXACT
        by_power = (
            isinstance(divisor := call.bound.get("other"), (int, float))
            and abs(math.frexp(divisor)[0]) == 0.5
        )
        return Kind.ROUNDED if by_power else Kind.POINTWISE


class Polynomial(OpRule):
    """A polynomial is computed by a recurrence of n steps, whose terms cancel near a root."""

    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        degrees = torch.as_tensor(call.bound["n"]).nan_to_num(0, 0, 0)
        # Its error grows with n, not its root.
        return max(1, int(degrees.max())) ** 2 if degrees.numel() else 1

    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        return [tensor for tensor in call.operands if tensor is call.bound["x"]]


class Rounded(OpRule):
    kind = Kind.ROUNDED


@dataclass(frozen=True)
class Arithmetic(Rounded):
    """One step, unless `alpha` or complex numbers make it several."""

    multiplies: bool = False

    def kind_of(self, call: OperatorCall) -> Kind:
        if self.multiplies:
            return (
                Kind.POINTWISE
                if any(tensor.is_complex() for tensor in call.tensors)
                else Kind.ROUNDED
            )
        return Kind.ROUNDED if call.bound.get("alpha", 1) in (1, -1) else Kind.POINTWISE


RULES = [
    Arithmetic("add sub rsub", cancels=True),
    Arithmetic("mul", multiplies=True),
    Division("div"),
    Polynomial("special_*_polynomial_*"),
    # These write a given constant, which a compiler may keep in higher precision than the tensor's.
    Rounded(
        "full full_like new_full fill scalar_tensor masked_fill index_fill where "
        "threshold constant_pad_nd"
    ),
    Rounded("clamp clamp_min clamp_max hardtanh"),
    Arange("arange"),
    Linspace("linspace"),
    Absolute("erf hardsigmoid", at_most_one=True),
    Absolute("logit"),
    Roots("special_bessel_* special_spherical_bessel_j0 special_airy_ai digamma polygamma sinc"),
    Pointwise("sin cos tanh", at_most_one=True),
    Pointwise("sigmoid", exponential=True, at_most_one=True),
    Pointwise("exp exp2 pow silu softplus mish sinh cosh erfc logspace", exponential=True),
    Pointwise(
        "gelu hardswish lerp addcmul addcdiv logaddexp logaddexp2 remainder softshrink",
        cancels=True,
    ),
    Pointwise(
        "gelu_backward silu_backward mish_backward hardswish_backward tanh_backward elu_backward",
        cancels=True,
    ),
    Pointwise("sigmoid_backward softplus_backward log_sigmoid_backward", cancels=True),
    # Torch does not tag these as pointwise in every release.
    Pointwise(
        "hardsigmoid_backward leaky_relu leaky_relu_backward elu celu "
        "log_sigmoid_forward _prelu_kernel"
    ),
    Pointwise("native_dropout_backward"),
]
