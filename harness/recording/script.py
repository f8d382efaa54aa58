"""Run a script with eager in torch.compile's place, and make a bundle of each thing that it compiles."""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import importlib
import inspect
import os
import sys
import types
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import torch_private
from ..core.evidence import Stage
from ..core.failures import Refusal, describe_error
from ..core.flags import Settings
from ..core.jobs import RecordedRepro, RecordedScript, RecordScript
from ..core.protocol import Context
from ..numerics.walk import tensor_slots, walk
from ..subjects.program import seed_everything
from . import global_settings, modules, rewrite
from .catalog import Catalog
from .recording import Recording

MOST_REPROS = 64
CUDA_CALLS = {
    **dict.fromkeys(("synchronize", "empty_cache", "set_device", "reset_peak_memory_stats", "init")),
    **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
    "get_device_name": "no GPU",
    "get_device_capability": (8, 0),
    "is_bf16_supported": True,
}


class StandInDevice(str):
    """Reads "cpu", and remembers that the script said "cuda"."""

    stands_for_cuda = True


class CompiledModule(torch.nn.Module):
    """Behaves as the module that torch.compile returns does."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self._orig_mod = module
        self.forward = call

    def __getattr__(self, name: str) -> Any:
        inner = super().__getattr__("_orig_mod")
        return inner if name == "_orig_mod" else getattr(inner, name)


class Recorder:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.baseline, self.backends = global_settings.snapshot(), torch_private.backends()
        self.real_compile = torch.compile
        self.recordings: dict[Any, Recording] = {}
        self.problems: dict[Any, str] = {}
        self.compiled = self.depth = self.resets = 0
        self.first_dtypes: dict[Any, Any] = {}
        self.wants_cuda = False

    def cuda(self) -> str:
        self.wants_cuda = True
        return "cuda" if torch.cuda.is_initialized() or os.environ.get("CUDA_VISIBLE_DEVICES") else StandInDevice("cpu")

    def compile(self, model: Any = None, **arguments: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("torch.") and caller != "torch.nn.modules.module":
            return self.real_compile(model, **arguments)  # Eager torch.cond and flex_attention need the real one.
        if model is None:
            return functools.partial(self.compile, **arguments)
        if arguments.pop("disable", False):
            return model
        if isinstance(model, type):
            model.__call__ = self.compile(model.__call__, **arguments)  # type: ignore[method-assign]
            return model
        self.compiled += 1

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.call(model, arguments, args, kwargs)

        standin = CompiledModule(model, call) if isinstance(model, torch.nn.Module) else functools.wraps(model)(call)
        self.catalog.compiled[id(standin)] = (standin, model)
        return standin

    def optimize(self, backend: Any = "inductor", *, nopython: bool = False, dynamic: Any = None, **rest: Any) -> Any:
        return functools.partial(self.compile, backend=backend, fullgraph=nopython, dynamic=dynamic)

    def reset(self) -> None:
        self.resets += 1

    def settings(self, arguments: dict[str, Any]) -> Settings:
        given = {key: arguments.get(key) for key in ("mode", "backend", "dynamic", "fullgraph")}
        ordinary = {"mode": "default", "backend": "inductor", "fullgraph": False}
        settings = {key: value for key, value in given.items() if value is not None and value != ordinary.get(key)}
        if isinstance(settings.get("backend"), str) and settings["backend"] not in self.backends:
            settings["backend"] = torch_private.lookup_backend(settings["backend"])
        options = {key.replace("-", "_"): value for key, value in (arguments.get("options") or {}).items()}
        return {**global_settings.changed_since(self.baseline), **options, **settings}

    def subject(self, model: Any, args: Any) -> tuple[Any, Any]:
        """A compiled method belongs with its object, and a module's forward is the module."""
        target = self.catalog.unwrap(model)
        name = getattr(target, "__name__", "")
        if args and isinstance(target, types.FunctionType):
            found = (vars(cls).get(key) for cls in type(args[0]).__mro__ for key in (name, "__call__"))
            if any(self.catalog.unwrap(method) is target for method in found):
                target, args = types.MethodType(target, args[0]), args[1:]
        owner = getattr(target, "__self__", None)
        if isinstance(owner, torch.nn.Module) and name == "forward" and not any(torch_private.module_hooks(owner)):
            return owner, args
        return torch_private.called_module(target), args

    def call(self, model: Any, arguments: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.depth:  # Inside another compiled object, which is traced as a whole.
            return model(*args, **kwargs)
        self.depth += 1
        try:
            target, own_args = self.subject(model, args)
            settings = self.settings(arguments)
            key = self.key(target, settings, own_args, kwargs, id(arguments))
            if key not in self.recordings and len(self.recordings) < MOST_REPROS:
                self.recordings[key] = Recording(self.catalog, target, settings)
            recording, call = self.recordings.get(key), None
            if recording and key not in self.problems:
                try:
                    call = recording.before(own_args, kwargs)
                except Exception as error:
                    self.problems[key] = (
                        str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
                    )
            result = model(*args, **kwargs)
            if recording and call is not None:
                recording.after(call, result)
            return result
        finally:
            self.depth -= 1

    def key(self, target: Any, settings: Settings, args: Any, kwargs: dict[str, Any], compiled: int) -> Any:
        """Dynamo keeps its state with the code, so compiling a function again continues the same sequence of
        calls. Another dtype, though, makes another repro."""
        code, owner = getattr(target, "__func__", target), getattr(target, "__self__", None)
        identity = id(code), id(owner), repr(settings), self.resets
        dtypes = tuple(str(slot.value.dtype) for slot in tensor_slots(walk([args, kwargs], "call")))
        return identity, self.first_dtypes.setdefault((compiled, identity), dtypes)

    def install(self, pretend_gpu: bool) -> None:
        torch.compile = self.compile
        torch.compiler.reset = self.reset
        torch_private.replace_entry_points(self.optimize, self.reset)
        modules.note_constructions()
        for name in ("assert_close", "assert_allclose"):
            setattr(torch.testing, name, lambda *args, **kwargs: None)
        if not torch.cuda.is_available():
            load = torch.load
            torch.load = lambda file, map_location=None, *args, **kwargs: load(file, "cpu", *args, **kwargs)
            for name, value in CUDA_CALLS.items():
                setattr(torch.cuda, name, lambda *args, value=value, **kwargs: value)
            # Only the script is told so; torch itself would try to start CUDA.
            torch.cuda.is_available = lambda: pretend_gpu and sys._getframe(1).f_globals is self.catalog.namespace


def parametrised(function: Any) -> list[dict[str, Any]]:
    """The arguments that pytest would call it with, fixtures aside."""
    cases: list[dict[str, Any]] = [{}]
    for mark in getattr(function, "pytestmark", ()):
        if mark.name == "parametrize" and len(mark.args) == 2:
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            rows = [row if len(names) > 1 or hasattr(row, "marks") else [row] for row in rows]
            rows = [row.values if hasattr(row, "marks") else row for row in rows]  # pytest.param
            cases = [{**case, **dict(zip(names, row))} for case in cases for row in rows]
    return cases


def run_tests_or_main(namespace: dict[str, Any]) -> None:
    """For a file that only defines things, as a test module does."""
    for name, value in list(namespace.items()):
        if isinstance(value, type) and issubclass(value, unittest.TestCase) and value.__module__ == "__main__":
            unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
        elif inspect.isfunction(value) and value.__globals__ is namespace:
            for case in parametrised(value) if name == "main" or name.startswith("test") else ():
                if case.keys() == inspect.signature(value).parameters.keys():
                    value(**case)


def watch_reads(folder: Path) -> set[str]:
    """Return a set that receives each file under the folder that is opened from now on."""
    reads: set[str] = set()

    def hook(event: str, details: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and isinstance(details[0], (str, os.PathLike))
            and not details[2] & (os.O_WRONLY | os.O_RDWR)
        ):
            path = Path(os.path.abspath(details[0]))
            if path.is_relative_to(folder) and "site-packages" not in path.parts:
                source = path.parent.parent / f"{path.name.partition('.')[0]}.py" if path.suffix == ".pyc" else path
                reads.add(str(source.relative_to(folder)))

    sys.addaudithook(hook)
    return reads


def record_script(job: RecordScript, context: Context) -> RecordedScript:
    path, text = Path(job.path), job.text
    torch_private.import_compiler()
    torch.set_num_threads(1)
    if "triton" in text and not context.gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # Enough to learn the arguments. The cells themselves need a GPU.
    tree = ast.parse(text, str(path))
    rewrite.number_lambdas(tree)
    script = types.ModuleType("__main__")
    catalog = Catalog(tree, vars(script))
    recorder = Recorder(catalog)
    hooks = {"__decorate__": catalog.decorate, "__cuda__": recorder.cuda, "__build_class__": catalog.build_class}
    hooks["__transformed__"] = catalog.transformed
    vars(script).update(__file__=str(path), __builtins__={**vars(builtins), **hooks})
    edited = rewrite.ForRecording().visit(rewrite.ReplaceCuda("__cuda__()").visit(copy.deepcopy(tree)))
    code = compile(ast.fix_missing_locations(edited), str(path), "exec", dont_inherit=True)

    os.chdir(path.parent)
    sys.modules["__main__"], sys.argv, sys.dont_write_bytecode = script, [str(path)], True
    sys.path.insert(0, str(path.parent))
    recorder.install(job.pretend_gpu)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy")
    seed_everything(0)  # So that a script which sets no seed gives the same bundle each time.
    reads, failure = watch_reads(path.parent), None
    context.enter(Stage.EAGER)
    try:
        exec(code, vars(script))
        if not recorder.recordings:
            run_tests_or_main(vars(script))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            failure = describe_error(error)
    context.enter(Stage.DONE)
    recorder.depth += 1
    notes = [
        f"The script assigns to {name}, which the bundle does not repeat." for name in rewrite.patched_attributes(tree)
    ]
    if failure and failure.type not in ("SystemExit", "AssertionError"):
        notes.append(f"The script stopped early, with {failure.type}: {failure.message[:200]}")
    called = [key for key, recording in recorder.recordings.items() if recording.calls or key in recorder.problems]
    repros = [write_repro(context, recorder, key, number, notes) for number, key in enumerate(called)]
    return RecordedScript(repros, recorder.compiled, failure, sorted(reads - {path.name}))


def write_repro(context: Context, recorder: Recorder, key: Any, number: int, notes: list[str]) -> RecordedRepro:
    recording = recorder.recordings[key]
    if key in recorder.problems:
        return RecordedRepro(problem=recorder.problems[key])
    try:
        bundle = recording.bundle("Recorded from a script by repromatrix.")
        bundle.meta["notes"] = [*notes, *bundle.meta["notes"]]
        if recorder.wants_cuda or recording.used_gpu:
            bundle.meta["reported_on"] = {"device": "cuda"}
        bundle.write(context.path(str(number)))
    except Refusal as refusal:
        return RecordedRepro(problem=str(refusal))
    return RecordedRepro(number, bundle.outputs)
