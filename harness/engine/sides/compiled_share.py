"""How much of a compiled call's work runs in graphs, and which graph breaks leave the rest to
eager.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...core.evidence import CompiledShare, GraphBreak
from .. import torch_private
from ..torch_private.graphs import DynamoGraph, OperatorLog, listening
from ..torch_private.interceptor import Function

MARK = "repromatrix::"
NAMED_BREAKS = 2
LAYERS = frozenset({"linear", "addmm", "convolution"}) | {
    f"{kind}{dimensions}d"
    for kind in ("conv", "conv_transpose", "convtranspose")
    for dimensions in (1, 2, 3)
}
# Beside views, these compute nothing.
BOOKKEEPING = frozenset(
    {"getitem", "getattr", "to", "detach_", "empty", "empty_like", "empty_strided", "random_"}
)

operators_of_graph: weakref.WeakKeyDictionary[DynamoGraph, list[str]] = weakref.WeakKeyDictionary()


@functools.cache
def is_work(name: str) -> bool:
    if name in BOOKKEEPING:
        return False
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    if not hasattr(packet, "overloads"):
        return True
    overloads = [getattr(packet, overload) for overload in packet.overloads()]  # type: ignore[union-attr]
    results = (
        result for overload in overloads for result in torch_private.schema(overload).returns
    )
    gives_tensor = any("Tensor" in str(result.type) for result in results)
    return gives_tensor and not any(one.is_view for one in overloads)


def name_of_node(node: Node, module: GraphModule) -> str | None:
    """None unless it gives a tensor."""
    value = node.meta.get("example_value")
    if not any(isinstance(leaf, torch.Tensor) for leaf in torch_private.tree_leaves(value)):
        return None
    if node.op == "call_module":
        return type(module.get_submodule(str(node.target))).__name__.lower()
    if node.op in ("call_function", "call_method"):
        return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    return None


def operators_in(graph: DynamoGraph) -> list[str]:
    if graph not in operators_of_graph:
        modules = [module for module in graph.eager.modules() if isinstance(module, GraphModule)]
        names = (name_of_node(node, module) for module in modules for node in module.graph.nodes)
        operators_of_graph[graph] = [name for name in names if name and is_work(name)]
    return operators_of_graph[graph]


class ShareCounter:
    """Listens to the graphs of compiled calls.

    What runs between two graphs is charged to the break before it.
    """

    def __init__(self) -> None:
        self.log: OperatorLog | None = None
        self.breaks: list[GraphBreak] = []
        self.compiled: list[str] = []
        self.eager: list[str] = []
        self.costs = collections.Counter[GraphBreak]()
        self.is_complete = True

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        log = self.log = OperatorLog() if OperatorLog.is_possible() else None
        self.is_complete &= log is not None
        try:
            with log.recording() if log else contextlib.nullcontext(), listening(self):
                yield
        finally:
            self.log = None
        if log:
            self.count_eager(log.names)

    def counting_calls_of(self, compiled: Function) -> Function:
        def counted(*args: object, **kwargs: object) -> object:
            with self.counting():
                return compiled(*args, **kwargs)

        return counted

    def count_eager(self, names: list[str]) -> None:
        cause = None
        for name in names:
            namespace, _, operator = name.partition("::")
            if name.startswith(MARK):
                cause = self.breaks[int(operator)]
            elif namespace != "autograd" and is_work(operator):
                self.eager.append(operator)
                self.costs.update([cause] if cause else [])

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return self.log.paused() if self.log else contextlib.nullcontext()

    def note_break(self, graph_break: GraphBreak) -> None:
        if self.log:
            self.log.mark(f"{MARK}{len(self.breaks)}")
            self.breaks.append(graph_break)

    def run_graph(self, graph: DynamoGraph, compiled: Function, args: tuple[object, ...]) -> object:
        with self.compiling(), listening(None):
            self.compiled += operators_in(graph)
            out = self.call_graph(graph, compiled, args)
        if graph.ends_at:
            self.note_break(graph.ends_at)
        return out

    def call_graph(self, graph: DynamoGraph, compiled: Function, args: Any) -> object:
        return compiled(*args)

    def share(self) -> CompiledShare | None:
        """None where it is not known, as for graphs that were compiled before the hooks were
        installed.
        """
        if not self.is_complete or not self.compiled:
            return None
        breaks = [graph_break for graph_break, _ in self.costs.most_common(NAMED_BREAKS)]
        return CompiledShare(
            operators=len(self.compiled),
            eager_operators=len(self.eager),
            layers=sum(name in LAYERS for name in self.compiled),
            eager_layers=sum(name in LAYERS for name in self.eager),
            breaks=breaks,
        )
