"""An FX graph as straight-line Python that needs only torch."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..core.failures import Refusal

# Checks of what was traced, which would stop the dtype and device axes, and bookkeeping.
DROPPED = re.compile(r"_assert_|sym_constrain_range|_guards_fn|profiler\.|_set_grad_enabled")


@dataclass(frozen=True)
class GraphStep:
    name: str
    operator: str
    expression: str
    uses: tuple[str, ...]

    def statement(self) -> str:
        return f"{self.name} = {self.expression}"


def spell(value: Any, names: dict[object, str]) -> str:
    if isinstance(value, torch.fx.Node):
        return names[value]
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(spell(item, names) for item in value)}]"
    if isinstance(value, torch.device):
        return "torch.device(DEVICE)"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(
        value, (bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)
    ):
        return repr(value)
    raise Refusal(f"the graph holds a {type(value).__name__}, which cannot be written as source")


def call_text(node: Any, names: dict[object, str]) -> tuple[str, str]:
    if node.target is operator.getitem:
        return "getitem", f"{names[node.args[0]]}[{spell(node.args[1], names)}]"
    name = str(node.target).removesuffix(".default")
    if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
        raise Refusal(f"the graph calls {getattr(node.target, '__name__', name)}, which is not a plain operator")
    kwargs = {
        key: value
        for key, value in node.kwargs.items()
        if (key, value) not in (("pin_memory", False), ("layout", torch.strided))
    }
    arguments = [
        *(spell(arg, names) for arg in node.args),
        *(f"{key}={spell(arg, names)}" for key, arg in kwargs.items()),
    ]
    return name, f"{'' if name.startswith('aten.') else 'torch.ops.'}{name}({', '.join(arguments)})"


def steps_of(module: Any, constant: Callable[[torch.Tensor, str], str]) -> tuple[list[GraphStep], list[str], list[str]]:
    """Return the steps, the inputs' names and the outputs'. `constant` names each tensor that the graph holds."""
    names: dict[Any, str] = {}
    steps = []
    inputs = []
    outputs = []
    for node in module.graph.nodes:
        names[node] = f"{node.name}_" if node.name in ("aten", "torch", "self", "float", "graph") else node.name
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
            name, text = call_text(node, names)
            steps.append(GraphStep(names[node], name, text, tuple(names[used] for used in node.all_input_nodes)))
    return steps, inputs, outputs
