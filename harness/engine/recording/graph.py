"""An FX graph as straight-line Python that needs only torch."""

from __future__ import annotations

import functools
import operator
import re
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ...core.failures import Refusal
from .expressions import device_source, sequence_source, value_source

# Checks of what was traced, which would stop the dtype and device axes, and bookkeeping.
DROPPED = re.compile(r"_assert_|sym_constrain_range|_guards_fn|profiler\.|_set_grad_enabled")


def spell(value: object, names: dict[object, str]) -> str:
    def special(part: object) -> str | None:
        if isinstance(part, (list, tuple)):  # Every operator takes a list.
            return f"[{', '.join(spell(item, names) for item in part)}]"
        return names[part] if isinstance(part, torch.fx.Node) else device_source(part)

    return value_source(value, special)


def call_text(node: Any, names: dict[object, str]) -> str:
    if node.target is operator.getitem:
        return f"{names[node.args[0]]}[{spell(node.args[1], names)}]"
    name = str(node.target).removesuffix(".default")
    if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
        raise Refusal(
            f"the graph calls {getattr(node.target, '__name__', name)}, "
            "which is not a plain operator"
        )
    kwargs = {
        key: value
        for key, value in node.kwargs.items()
        if (key, value) not in (("pin_memory", False), ("layout", torch.strided))
    }
    arguments = [
        *(spell(arg, names) for arg in node.args),
        *(f"{key}={spell(arg, names)}" for key, arg in kwargs.items()),
    ]
    return f"{'' if name.startswith('aten.') else 'torch.ops.'}{name}({', '.join(arguments)})"


def method_of(module: Any, constant: Callable[[torch.Tensor, str], str]) -> str:
    """A method that runs the graph, from its parameters on.

    `constant` names each tensor that the graph holds.
    """
    names: dict[Any, str] = {}
    lines = []
    inputs = []
    outputs = []
    for node in module.graph.nodes:
        names[node] = (
            f"{node.name}_"
            if node.name in ("aten", "torch", "self", "float", "graph")
            else node.name
        )
        if node.op == "placeholder":
            inputs.append(names[node])
        elif node.op == "get_attr":
            value = functools.reduce(getattr, node.target.split("."), module)
            if not isinstance(value, torch.Tensor):
                raise Refusal("the graph has control flow")
            names[node] = constant(value, node.target)
        elif node.op == "output":
            results = node.args[0] if isinstance(node.args[0], (list, tuple)) else [node.args[0]]
            outputs = [spell(result, names) for result in results]
        elif not DROPPED.search(str(node.target)):
            lines.append(f"{names[node]} = {call_text(node, names)}")
    lines.append(f"return {sequence_source((), outputs)}")
    return f"({', '.join(['self', *inputs])}):\n" + textwrap.indent("\n".join(lines), "    ")
