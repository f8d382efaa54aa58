"""Following a module through torch.export and AOTInductor, to the calls of what comes out."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
import weakref
from dataclasses import replace
from typing import Any

import torch

from ...core.call import Args, Kwargs
from . import foreign_modes
from .compiled_object import CallWatcher, CompiledObject, callable_like
from .exported_programs import ExportSource, take_tensors, with_same_tensors
from .interceptor import Function, Kind, acts_for_user


def first_argument(args: Args, kwargs: Kwargs, skip: int = 0) -> Any:
    return [*args, *kwargs.values()][skip]


def file_of(path: object) -> str | None:
    return os.path.realpath(path) if isinstance(path, (str, os.PathLike)) else None


class Exports:
    def __init__(self, watcher: CallWatcher) -> None:
        self.watcher = watcher
        # By exported program, with the code that its graph had. One that the user has edited stands
        # for itself.
        self.sources: weakref.WeakKeyDictionary[Any, tuple[ExportSource, str]] = (
            weakref.WeakKeyDictionary()
        )
        self.saved: dict[str | None, ExportSource | None] = {}  # By the file of a saved program.
        self.packages: dict[str | None, CompiledObject] = {}  # By the file that AOTInductor wrote.

    def handlers(self) -> dict[Kind, Function]:
        handlers: dict[Kind, Any] = {
            "export": self.export,
            "decompose": self.decompose,
            "unlift": self.unlift,
            "save_export": self.save,
            "load_export": self.load,
            "compile_ahead": self.compile_ahead,
            "load": self.load_package,
        }
        return handlers

    def source_of(self, program: Any) -> ExportSource | None:
        source, graph = self.sources.get(program, (None, ""))
        return source if source and graph == str(program.graph) else None

    def remember(self, program: Any, source: ExportSource | None) -> object:
        if source:
            self.sources[program] = source, str(program.graph)
        return program

    def export(self, real: Function, *args: object, **kwargs: object) -> object:
        module = first_argument(args, kwargs)
        as_written = with_same_tensors(module) if isinstance(module, torch.nn.Module) else None
        with self.watcher.exporting():
            program = real(*args, **kwargs)
        return self.remember(
            program, None if as_written is None else ExportSource.of(program, as_written)
        )

    def decompose(self, real: Function, program: object, *args: object, **kwargs: object) -> object:
        """A decomposition of the user's own may mean to change the result."""
        table = first_argument(args, kwargs) if args or kwargs else None
        is_torchs = all(
            getattr(one, "__module__", "").startswith("torch.")
            for one in dict(table or {}).values()
        )
        with self.watcher.exporting():
            decomposed = real(program, *args, **kwargs)
        return self.remember(decomposed, self.source_of(program) if is_torchs else None)

    def save(self, real: Function, *args: object, **kwargs: object) -> object:
        if file := file_of(first_argument(args, kwargs, skip=1)):
            self.saved[file] = self.source_of(first_argument(args, kwargs))
        return real(*args, **kwargs)

    def load(self, real: Function, *args: object, **kwargs: object) -> object:
        return self.remember(
            real(*args, **kwargs), self.saved.get(file_of(first_argument(args, kwargs)))
        )

    def unlift(self, real: Function, program: object, *args: object, **kwargs: object) -> object:
        """Each graph module has a class of its own, which gets a new `__call__` whenever its graph
        is edited.
        """
        exported = real(program, *args, **kwargs)
        source = self.source_of(program)
        if source is None:
            return exported

        call = type(exported).__call__
        subject = CompiledObject(
            with_same_tensors(source.module), "the exported program", source=source
        )
        watched = self.watcher.wrap(subject, call.__get__(exported))
        own = weakref.ref(exported)

        def call_watched(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            is_traced = foreign_modes() or not acts_for_user(sys._getframe(1))
            if module is not own() or is_traced or not self.watcher.is_idle():
                return call(module, *args, **kwargs)
            take_tensors(subject.eager, module)
            return watched(*args, **kwargs)

        type(exported).__call__ = call_watched
        return exported

    def compile_ahead(self, real: Function, *args: object, **kwargs: object) -> object:
        program = first_argument(args, kwargs)
        subject = self.subject_of_package(program)
        if self.watcher.compiles:
            path = self.watcher.build(
                replace(subject, name=real.__name__), None, lambda: real(*args, **kwargs)
            )
        else:  # An empty file stands for the package.
            path = kwargs.get("package_path") or tempfile.mkstemp(".pt2")[1]
        self.watcher.count_compiled()
        if file := file_of(path):
            self.packages[file] = subject
        return path

    def subject_of_package(self, program: Any) -> CompiledObject:
        """A package has the weights as they are now."""
        eager = program
        source = None
        if isinstance(program, torch.export.ExportedProgram):
            with self.watcher.exporting():
                eager = program.module()
            source = self.source_of(program) or ExportSource.of(program, eager)
            if source.module is not eager:
                exported = eager
                eager = with_same_tensors(source.module)
                take_tensors(eager, exported)
        return package_of(copy.deepcopy(eager), source)

    def load_package(self, real: Function, path: Any, *args: object, **kwargs: object) -> object:
        known = self.packages.get(file_of(path))
        subject = (
            package_of(copy.deepcopy(known.eager), known.source)
            if known
            else package_of(None, None)
        )
        loaded = real(path, *args, **kwargs) if self.watcher.compiles or not known else known.eager
        if load_constants := getattr(loaded, "load_constants", None):

            def with_other_constants(*args: object, **kwargs: object) -> object:
                subject.eager = None
                return load_constants(*args, **kwargs)

            loaded.load_constants = with_other_constants
        return callable_like(loaded, self.watcher.wrap(subject, loaded))


def package_of(eager: object, source: ExportSource | None) -> CompiledObject:
    return CompiledObject(
        eager,
        "the AOTInductor model",
        is_graph=True,
        has_own_state=True,
        has_autograd=False,
        source=source,
    )
