"""A call into torch as source, with names in place of its tensors and nothing private in it."""

from __future__ import annotations

import inspect
import math
from typing import Any, Literal

import torch
from torch.overrides import resolve_name

from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from ...core.private_text import may_be_private
from ...core.whole_runs import CallSketch, TensorForm
from ..numerics.tensors import dtype_name, is_plain
from ..recording.expressions import value_source

LARGEST_NUMBER = 10**6  # A larger whole number may identify someone.
LONGEST_SEQUENCE = 8  # A longer one is likely to be data.


def may_be_data(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) > LONGEST_SEQUENCE
    if isinstance(value, int):
        return abs(value) > LARGEST_NUMBER
    return isinstance(value, bytes) or (isinstance(value, str) and may_be_private(value))


def sketch(
    kind: Literal["function", "module", "optimizer"], callee: str, args: Args, kwargs: Kwargs
) -> CallSketch | None:
    forms: list[TensorForm] = []

    def special(value: object) -> str | None:
        if may_be_data(value):
            raise Refusal("it may be private")
        if isinstance(value, float) and math.isfinite(value) and may_be_private(repr(value)):
            return repr(float(f"{value:.2g}"))  # Its digits may have come from the data.
        if not isinstance(value, torch.Tensor) or not is_plain(value):
            return None
        dtype = dtype_name(value.dtype)
        forms.append(TensorForm(list(value.shape), dtype, value.requires_grad, value.device.type))
        return f"x{len(forms) - 1}"

    try:
        positional = [value_source(value, special) for value in args]
        named = [f"{name}={value_source(value, special)}" for name, value in kwargs.items()]
    except Refusal:
        return None
    return CallSketch(kind, callee, ", ".join([*positional, *named]), forms)


def of_function(func: Any, args: Args, kwargs: Kwargs) -> CallSketch | None:
    name = resolve_name(func)
    return sketch("function", name, args, kwargs) if name else None


def is_layer_of_torch(module: torch.nn.Module) -> bool:
    kind = type(module)
    return getattr(torch.nn, kind.__name__, None) is kind and not any(
        True for _ in module.children()
    )


def of_layer(module: torch.nn.Module, args: Args) -> CallSketch | None:
    """Torch's own layers print themselves as the call that makes them."""
    callee = f"torch.nn.{module!r}"
    parameter = next(module.parameters(), None)
    if parameter is not None and parameter.dtype != torch.float32:
        callee += f".to({parameter.dtype})"
    return sketch("module", callee + ("" if module.training else ".eval()"), args, {})


def of_optimizer(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> CallSketch | None:
    kind = type(optimizer)
    if getattr(torch.optim, kind.__name__, None) is not kind:
        return None
    group = next(
        one for one in optimizer.param_groups if any(parameter is other for other in one["params"])
    )
    defaults = inspect.signature(kind).parameters
    settings = {
        name: value
        for name, value in group.items()
        if name in defaults and name != "params" and value != defaults[name].default
    }
    return sketch("optimizer", f"torch.optim.{kind.__name__}", ([parameter],), settings)
