"""What each way into the compiler has compiled, handed to a watcher together with its eager side."""

from __future__ import annotations

import copy
import functools
import os
import tempfile
import types
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from . import unwrapped
from .interceptor import Function, Interceptor, Kind


@dataclass
class CompiledObject:
    """One compiled object."""

    eager: Any  # What it should equal. None where that is not known.
    name: str
    by_dynamo: bool = False  # Whose counters then have to show that anything was compiled.
    is_graph: bool = False  # It may return a list for a tuple, and the other way round.
    boxed: bool = False  # It takes one list of arguments, and empties it.
    hides_state: bool = False  # It has its own copy of the parameters and buffers.
    has_autograd: bool = True
    returns_pullback: bool = False  # Its second result is a function, which is judged when it is called.
    context: object = None  # Dynamo's, which says how it was compiled.

    def arguments(self, args: Any) -> Any:
        return tuple(args[0]) if self.boxed else args

    def results(self, out: Any) -> object:
        if self.returns_pullback:
            return [out[0], *out[2:]]
        return list(out) if self.is_graph and isinstance(out, tuple) else out


class CallWatcher(Protocol):
    @property
    def compiles(self) -> bool: ...
    @property
    def judges_transforms(self) -> bool: ...
    def judges_transform_here(self) -> bool: ...
    def is_idle(self) -> bool: ...
    def arguments(self, given: dict[str, Any]) -> dict[str, Any]: ...
    def count_compiled(self) -> None: ...
    def build(self, subject: CompiledObject, inputs: Any, make: Function) -> object: ...
    def wrap(self, subject: CompiledObject, compiled: Function) -> Function: ...


def name_of(target: Any) -> str:
    target = unwrapped(target)
    if isinstance(owner := getattr(target, "__self__", None), torch.nn.Module):
        target = owner
    return str(getattr(target, "__name__", type(target).__name__))


def pull_back(vjp: Function, primals: Any, options: dict[str, object], *cotangents: object, **kwargs: object) -> object:
    return vjp(*primals, **options)[1](*cotangents, **kwargs)


class EntryPoints:
    def __init__(self, watcher: CallWatcher) -> None:
        self.watcher = watcher
        self.built: dict[str, Any] = {}  # The eager module of each file that AOTInductor wrote.
        self.inside: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()

    def interceptor(self) -> Interceptor:
        handlers: dict[Kind, Function] = {
            "compile": self.compile,
            "optimize": self.optimize,
            "trace": self.trace,
            "compile_graph": self.compile_graph,
            "compile_boxed_graph": functools.partial(self.compile_graph, boxed=True),
            "compile_ahead": self.compile_ahead,
            "load": self.load,
        }
        if self.watcher.judges_transforms:
            handlers.update({"transform": self.transform, "jvp": self.jvp, "vjp": self.vjp})
        return Interceptor(handlers, self.watcher.is_idle)

    def watched(self, model: object, make: Function, by_dynamo: bool = True) -> Any:
        if isinstance(model, type):
            model.__call__ = self.watched(model.__call__, make)  # type: ignore[method-assign]
            return model
        # Dynamo knows its own wrappers when it is given one again, but not ours around them.
        compiled = make(self.inside.get(model, model) if isinstance(model, types.FunctionType) else model)
        if compiled is model:
            return model
        function = compiled.forward if isinstance(compiled, torch.nn.Module) else compiled
        watched = self.watcher.wrap(CompiledObject(model, name_of(model), by_dynamo), function)
        self.inside[watched] = function
        if function is compiled:
            return watched
        compiled.forward = watched
        return compiled

    def compile(self, real: Function, model: Any = None, **arguments: object) -> object:
        if model is None:
            return functools.partial(self.compile, real, **arguments)
        if arguments.get("disable"):
            return real(model, **arguments)
        return self.watched(model, functools.partial(real, **self.watcher.arguments(arguments)))

    def optimize(self, real: Function, *args: object, **kwargs: object) -> object:
        self.watcher.arguments({"by": real.__name__})
        return functools.partial(self.watched, make=real(*args, **kwargs))

    def trace(self, real: Function, model: object, *args: object, **kwargs: object) -> object:
        self.watcher.arguments({"by": real.__name__})
        return self.watched(model, lambda model: real(model, *args, **kwargs), by_dynamo=False)

    def transform(self, real: Function, *args: object, **kwargs: object) -> Function:
        """A compiled call under a transform cannot be repeated by itself, so the transformed function is judged."""
        made = real(*args, **kwargs)
        judged = self.watcher.wrap(CompiledObject(made, f"torch.func.{real.__name__}", by_dynamo=True), made)

        @functools.wraps(made, updated=[])
        def transformed(*args: object, **kwargs: object) -> object:
            is_judged = not torch.compiler.is_dynamo_compiling() and self.watcher.judges_transform_here()
            return (judged if is_judged else made)(*args, **kwargs)

        vars(transformed)["_torchdynamo_orig_callable"] = made  # By which a snapshot finds what it reaches.
        return transformed

    def jvp(self, real: Function, *args: object, **kwargs: object) -> object:
        if not self.watcher.judges_transform_here():
            return real(*args, **kwargs)
        return self.watcher.wrap(CompiledObject(real, "torch.func.jvp", by_dynamo=True), real)(*args, **kwargs)

    def vjp(self, real: Function, *args: object, **kwargs: object) -> object:
        if not self.watcher.judges_transform_here():
            return real(*args, **kwargs)
        subject = CompiledObject(real, "torch.func.vjp", by_dynamo=True, returns_pullback=True)
        results, pullback, *rest = self.watcher.wrap(subject, real)(*args, **kwargs)
        eager = functools.partial(pull_back, real, args, kwargs)
        return results, self.watcher.wrap(CompiledObject(eager, "the result of torch.func.vjp", True), pullback), *rest

    def compile_graph(self, real: Function, *args: object, boxed: bool = False, **kwargs: object) -> object:
        graph, inputs = [*args, *kwargs.values()][:2]
        subject = CompiledObject(graph, real.__name__, is_graph=True, boxed=boxed, has_autograd=not boxed)
        if isinstance(graph, torch.fx.GraphModule):  # Inductor's passes rewrite the graph in place.
            subject.eager = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compiled = self.watcher.build(
            subject, inputs, lambda: real(*args, **kwargs) if self.watcher.compiles else graph
        )
        return self.callable_like(compiled, subject)

    def compile_ahead(self, real: Function, *args: object, **kwargs: object) -> object:
        program = [*args, *kwargs.values()][0]
        eager = copy.deepcopy(program.module() if isinstance(program, torch.export.ExportedProgram) else program)
        if self.watcher.compiles:
            path = self.watcher.build(CompiledObject(eager, real.__name__), None, lambda: real(*args, **kwargs))
        else:  # An empty file stands for the package.
            path = kwargs.get("package_path") or tempfile.mkstemp(".pt2")[1]
        self.watcher.count_compiled()
        if isinstance(path, (str, os.PathLike)):
            self.built[os.path.realpath(path)] = eager
        return path

    def load(self, real: Function, path: Any, *args: object, **kwargs: object) -> object:
        eager = self.built.get(os.path.realpath(path)) if isinstance(path, (str, os.PathLike)) else None
        subject = CompiledObject(
            copy.deepcopy(eager), "the AOTInductor model", is_graph=True, hides_state=True, has_autograd=False
        )
        loaded = real(path, *args, **kwargs) if self.watcher.compiles or eager is None else eager
        if load_constants := getattr(loaded, "load_constants", None):

            def with_other_constants(*args: object, **kwargs: object) -> object:
                subject.eager = None
                return load_constants(*args, **kwargs)

            loaded.load_constants = with_other_constants
        return self.callable_like(loaded, subject)

    def callable_like(self, compiled: Any, subject: CompiledObject) -> object:
        """Watched, and with all of its attributes."""
        call = self.watcher.wrap(subject, compiled)

        class WatchedArtifact:
            _boxed_call = subject.boxed

            def __deepcopy__(self, memo: object) -> WatchedArtifact:
                return self

            def __call__(self, *args: Any, **kwargs: Any) -> object:
                return call(*args, **kwargs)

            def __getattr__(self, name: str) -> object:
                return getattr(compiled, name)

        return WatchedArtifact()
