"""Plain Python in place of torch's higher-order operators, which compile themselves even in eager.

No replay can enter a compiled operator. These stand-ins compute the same with ordinary operators
and autograd.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from .interceptor import Function, Interceptor

COMPILE_THEMSELVES = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


def implementation(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"torch._higher_order_ops.{module}"), name)


def cond(predicate: object, if_true: Function, if_false: Function, operands: Any) -> object:
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    condition: Function, body: Function, carried: Any, additional: Any, **hints: object
) -> object:
    while condition(*carried, *additional):
        carried = body(*carried, *additional)
    return tuple(carried)


def scan(
    combine: Function, initial: Any, sequences: Any, additional: Any, **hints: object
) -> object:
    carried = list(initial)
    results = []
    for items in zip(*sequences):
        returned = combine(*carried, *items, *additional)
        carried = list(returned[: len(carried)])
        results.append(returned[len(carried) :])
    return [*carried, *(torch.stack(steps) for steps in zip(*results))]


def associative_scan(combine: Function, sequences: Any, additional: Any) -> object:
    return implementation("associative_scan", "generic_associative_scan")(
        combine, sequences, additional_inputs=additional
    )


def flex_attention(*args: object) -> object:
    return implementation("flex_attention", "math_attention")(*args)


def map_rows(*args: object, **hints: object) -> object:
    return implementation("map", "map_dense")(*args)


PLAIN: dict[str, Function] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "associative_scan": associative_scan,
    "flex_attention": flex_attention,
    "map_impl": map_rows,
}


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """It holds for this thread alone."""
    thread = threading.get_ident()
    real_compile = torch.compile
    real_call = torch._ops.HigherOrderOperator.__call__

    def compile_unless_torchs(model: object = None, **arguments: object) -> object:
        modules = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(sys._getframe(1))
        )
        is_torchs = next(name for name in modules if name != Interceptor.__module__).startswith(
            COMPILE_THEMSELVES
        )
        return (
            model
            if is_torchs and threading.get_ident() == thread
            else real_compile(model, **arguments)
        )

    def call_plainly(operator: Any, /, *args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread and operator.name() in PLAIN:
            return PLAIN[operator.name()](*args, **kwargs)
        return real_call(operator, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "compile", compile_unless_torchs))
        stack.enter_context(
            mock.patch.object(torch._ops.HigherOrderOperator, "__call__", call_plainly)
        )
        yield
