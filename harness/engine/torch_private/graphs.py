"""The graphs that dynamo hands to its backend, and the places where it gives up on one.

While these hooks are installed, each new graph reports its runs to the listener of the thread that
runs it. A graph keeps that wrapper afterwards, which then only passes the call on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any, Protocol
from unittest import mock

import torch
from torch.fx import GraphModule

from ...core.evidence import GraphBreak
from ...core.files import PACKAGE
from .interceptor import Function
from .shared_hooks import SharedHooks

LONGEST_REASON = 160


def copy_of(module: GraphModule) -> GraphModule:
    """A backend may rewrite the graph that it is given, and those within it.

    The copy shares only tensors.
    """
    duplicate = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_of(child))
    return duplicate


class DynamoGraph:
    def __init__(self, module: GraphModule) -> None:
        self.eager = copy_of(module)
        self.ends_at: GraphBreak | None = None  # None where it ends with its function.


class GraphListener(Protocol):
    def run_graph(
        self, graph: DynamoGraph, compiled: Function, args: tuple[object, ...]
    ) -> object: ...

    def compiling(self) -> contextlib.AbstractContextManager[None]: ...

    def note_break(self, graph_break: GraphBreak) -> None: ...


class GraphsThreadState(threading.local):
    listener: GraphListener | None = None
    # Of the frame that is being compiled.
    refusals: list[Any] | None = None
    graph: DynamoGraph | None = None


this_thread = GraphsThreadState()


@contextlib.contextmanager
def listening(listener: GraphListener | None) -> Iterator[None]:
    before = this_thread.listener
    this_thread.listener = listener
    try:
        yield
    finally:
        this_thread.listener = before


def reporting(graph: DynamoGraph, compiled: Function) -> Function:
    """Dynamo calls what its backend returns with tracing switched off,
    so nothing here is compiled.
    """

    def run_graph(*args: object) -> object:
        listener = this_thread.listener
        return compiled(*args) if listener is None else listener.run_graph(graph, compiled, args)

    return run_graph


def innermost_break(refusals: list[Any]) -> GraphBreak | None:
    """Dynamo refuses again in each function around the statement that it cannot trace."""
    placed = [refusal for refusal in refusals if refusal.category and refusal.real_stack]
    if not placed:
        return None
    refusal = max(placed, key=lambda refusal: len(refusal.real_stack))
    others = [frame for frame in refusal.real_stack if not frame.filename.startswith(f"{PACKAGE}/")]
    if not others:  # Dynamo has tried one of our own wrappers.
        return None
    frame = others[-1]
    reason = str(refusal.msg).strip().partition("\n")[0][:LONGEST_REASON]
    return GraphBreak(f"{os.path.basename(frame.filename)}:{frame.lineno}", reason)


def hook_backend(call_backend: Function) -> Function:
    @functools.wraps(call_backend)
    def call_user_compiler(
        output: Any, module: GraphModule, *args: object, **kwargs: object
    ) -> object:
        is_saved_by_torch = output.export or getattr(output, "package", None) is not None
        if is_saved_by_torch or this_thread.refusals is None:
            return call_backend(output, module, *args, **kwargs)
        graph = this_thread.graph = DynamoGraph(module)
        compiled = call_backend(output, module, *args, **kwargs)
        # Dynamo recognises a graph that its backend has handed back, and generates its code now.
        lazy = getattr(compiled, "__self__", compiled)
        if isinstance(lazy, GraphModule) and hasattr(lazy, "real_recompile"):
            lazy.real_recompile()
        return reporting(graph, compiled)

    return call_user_compiler


def hook_frames(compile_frame: Function) -> Function:
    @functools.wraps(compile_frame)
    def compile_and_report(*args: object, **kwargs: object) -> object:
        # Torch compiles for its own ends while it compiles a frame.
        if this_thread.refusals is not None:
            return compile_frame(*args, **kwargs)
        listener = this_thread.listener
        refusals = this_thread.refusals = []
        this_thread.graph = None
        try:
            with listener.compiling() if listener else contextlib.nullcontext(), listening(None):
                return compile_frame(*args, **kwargs)
        finally:
            this_thread.refusals = None
            graph_break = innermost_break(refusals)
            if this_thread.graph:
                this_thread.graph.ends_at = graph_break
            elif listener and graph_break:
                listener.note_break(graph_break)
            this_thread.graph = None

    return compile_and_report


def hook_refusals(add_to_stats: Function) -> Function:
    @functools.wraps(add_to_stats)
    def note_and_add(refusal: object, *args: object, **kwargs: object) -> object:
        if this_thread.refusals is not None:
            this_thread.refusals.append(refusal)
        return add_to_stats(refusal, *args, **kwargs)

    return note_and_add


def patches() -> list[contextlib.AbstractContextManager[object]]:
    hooks: list[tuple[object, str, Function]] = [
        (importlib.import_module("torch._dynamo.convert_frame"), "_compile", hook_frames),
        (
            importlib.import_module("torch._dynamo.output_graph").OutputGraph,
            "call_user_compiler",
            hook_backend,
        ),
        (importlib.import_module("torch._dynamo.exc").Unsupported, "add_to_stats", hook_refusals),
    ]
    return [
        mock.patch.object(owner, name, hook(getattr(owner, name))) for owner, name, hook in hooks
    ]


graph_hooks = SharedHooks(patches)


class OperatorLog:
    """The operators that this thread runs, from the profiler's older interface, which changes no
    result.
    """

    def __init__(self) -> None:
        # The outermost operators and the marks, in order. It is filled at the end.
        self.names: list[str] = []

    @staticmethod
    def is_possible() -> bool:
        """There can be only one profiler, and the program's own goes first."""
        return (
            hasattr(torch.autograd, "_enable_profiler_legacy")
            and not torch.autograd._profiler_enabled()
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        profiler = torch._C._profiler
        options = [False] * 5  # No shapes, memory, stacks, FLOPs or modules.
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, *options, profiler._ExperimentalConfig()
        )
        torch.autograd._enable_profiler_legacy(config)
        try:
            yield
        finally:
            for events in torch.autograd._disable_profiler_legacy():
                self.names += outermost_operators(events)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        torch.autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)

    def mark(self, name: str) -> None:
        """The name needs a namespace, as an operator's has."""
        with torch._C._profiler._RecordFunctionFast(name):
            pass


def outermost_operators(events: list[Any]) -> Iterator[str]:
    """A backward pass counts as one operator.

    Other ranges, which have no namespace, are looked into.
    """
    inside = None
    for event in events:
        if event.kind() == "push" and inside is None and "::" in event.name():
            inside = event.handle()
            yield event.name()
        elif event.kind() == "pop" and event.handle() == inside:
            inside = None
