"""Short Python expressions for the values of a tensor."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import Any

import torch

from ...core import syntax
from ..numerics.tensors import bitwise_equal
from .expressions import scalar_source

ALWAYS_LITERAL = 16
SMALL_START = 1000  # A run of numbers from beyond this may be one of customers' ids.


def number(value: Any, dtype: torch.dtype) -> str:
    """The shortest spelling that gives the value back."""
    if isinstance(value, list):
        return f"[{', '.join(number(item, dtype) for item in value)}]"
    if not isinstance(value, float) or not math.isfinite(value):
        return scalar_source(value) or repr(value)
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(
        next(
            (short for short in spellings if torch.tensor(short, dtype=dtype).item() == value),
            value,
        )
    )


def typed(tensor: torch.Tensor) -> str:
    return (
        ""
        if tensor.dtype == torch.float32 == torch.get_default_dtype()
        else f", dtype={tensor.dtype}"
    )


def sizes(tensor: torch.Tensor) -> str:
    """Spells the shape as the arguments of torch.randn."""
    return ", ".join(map(str, tensor.shape)) or "()"


def with_method(expression: str, call: str) -> str:
    binds_tightly = isinstance(
        syntax.parse_expression(expression), (ast.Call, ast.Name, ast.Subscript, ast.Attribute)
    )
    return f"{expression}.{call}" if binds_tightly else f"({expression}).{call}"


def literal(tensor: torch.Tensor) -> str:
    return f"torch.tensor({number(tensor.tolist(), tensor.dtype)}{typed(tensor)})"


def is_round(value: Any) -> bool:
    """A number of two digits says nothing of anyone's data, nor does the end of a type's range."""
    size = abs(value)
    return (
        not 1e-30 < size < 1e30
        or math.isclose(float(f"{size:.2g}"), size, rel_tol=1e-6)
        or math.log2(size + 1) % 1 == 0
        or math.log2(size) % 1 == 0
    )


def round_range(low: int, high: int) -> tuple[int, int]:
    """One within the given range whose ends are none of the real values, unless they are small."""
    step = 10 ** max(0, len(str(max(abs(low), abs(high)))) - 3)
    if step == 1:
        return low, high
    inner = -(-low // step) * step, high // step * step
    return inner if inner[0] <= inner[1] else (inner[1], inner[1])


def progressions(flat: torch.Tensor) -> Iterator[str]:
    """Flat tensors that run from its first value to its last."""
    count = flat.numel()
    first = number(flat[0].item(), flat.dtype)
    last = number(flat[-1].item(), flat.dtype)
    yield f"torch.arange({first}, {number(flat[0].item() + count, flat.dtype)}{typed(flat)})"
    yield f"torch.linspace({first}, {last}, {count}{typed(flat)})"
    if flat.is_floating_point() and flat[0] > 0 and flat[-1] > 0 and flat.isfinite().all():
        low, high = (round(math.log10(flat[index].item()), 3) for index in (0, -1))
        yield f"torch.logspace({low}, {high}, {count}{typed(flat)})"


def repetitions(flat: torch.Tensor) -> Iterator[str]:
    for period in range(2, min(ALWAYS_LITERAL, flat.numel() // 2) + 1):
        if flat.numel() % period == 0 and flat[period] == flat[0]:
            yield f"{literal(flat[:period])}.repeat({flat.numel() // period})"


def gives(expression: str, tensor: torch.Tensor) -> bool:
    try:
        return bitwise_equal(eval(expression, {"torch": torch}), tensor)
    except (RuntimeError, OverflowError):
        return False


def pattern(tensor: torch.Tensor, real_values: bool) -> str | None:
    """An exact and short expression, where the values follow a rule.

    Without `real_values`, one that quotes no data.
    """
    flat = tensor.reshape(-1)
    shape = tuple(tensor.shape)
    if not flat.numel():
        return f"torch.zeros({shape}{typed(tensor)})"
    options = [f"torch.{name}({sizes(tensor)}{typed(tensor)})" for name in ("zeros", "ones")]
    if real_values or is_round(flat[0].item()):
        options.append(
            f"torch.full({shape}, {number(flat[0].item(), tensor.dtype)}{typed(tensor)})"
        )
    is_number = not tensor.is_complex() and tensor.dtype != torch.bool
    if (
        flat.numel() > 4
        and is_number
        and (real_values or abs(flat[0].item()) < SMALL_START or is_round(flat[0].item()))
    ):
        view = f".view{shape}" if len(shape) > 1 else ""
        options += [f"{values}{view}" for values in progressions(flat)]
        options += [f"{values}{view}" for values in repetitions(flat)] if real_values else []
    return next((option for option in options if gives(option, tensor)), None)


def seeded(tensor: torch.Tensor) -> str:
    """Random values of like size.

    They are drawn in float32, where a seed means the same on every release.
    """
    shape = sizes(tensor)
    if torch.get_default_dtype() != torch.float32:
        shape += ", dtype=torch.float32"
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {tensor.float().mean():.2g}"
    if tensor.is_complex():
        return f"torch.randn({sizes(tensor)}{typed(tensor)}) * {tensor.abs().mean():.2g}"
    if not tensor.is_floating_point():
        first, last = round_range(int(tensor.long().min()), min(int(tensor.long().max()), 2**62))
        return f"torch.randint({first}, {last + 1}, {tuple(tensor.shape)}{typed(tensor)})"
    values = tensor.double().nan_to_num(0.0, 0.0, 0.0).clamp(-1e30, 1e30)
    low = float(values.min())
    mean = float(values.mean())
    deviation = float(values.std(correction=int(values.numel() > 1)))
    if low >= 0:
        draw = f"torch.rand({shape})"
        scale = float(values.max()) - low
        shift = low
    else:
        draw = f"torch.randn({shape})"
        scale = deviation
        shift = mean if abs(mean) > deviation / 4 else 0.0
    factor = f" * {scale:.2g}" if abs(scale - 1) > 0.15 else ""
    sign = "+" if shift > 0 else "-"
    offset = f" {sign} {abs(shift):.2g}" if shift else ""
    text = draw + factor + offset
    return text if tensor.dtype == torch.float32 else with_method(text, f"to({tensor.dtype})")
