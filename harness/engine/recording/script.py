"""Run a script with eager in torch.compile's place, and make a bundle of each thing that it
compiles.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import importlib
import json
import os
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from ...core import syntax
from ...core.call import Args, Kwargs
from ...core.evidence import Stage
from ...core.failures import Refusal, describe_error, in_words
from ...core.files import write_atomically
from ...core.flags import Settings
from ...core.jobs import Moment, RecordedRepro, RecordedScript, RecordScript
from ...core.protocol import Context
from ...core.serial import to_json
from .. import torch_private
from ..file_view import writes
from ..numerics.walk import tensor_slots, walk
from ..sides import without_gpu
from ..sides.generators import seed_everything
from ..sides.replace_cuda import ReplaceCuda
from ..torch_private import shortcuts
from ..torch_private.interceptor import Function, Interceptor, Kind
from . import global_settings, main, modules, rewrite
from .catalog import Catalog
from .reads import ReadLog
from .recording import Recording

MOST_REPROS = 64


class StandInDevice(str):
    """Reads "cpu", and remembers that the script said "cuda"."""

    stands_for_cuda = True


class CompiledModule(torch.nn.Module):
    """Behaves as the module that torch.compile returns does."""

    def __init__(
        self, module: torch.nn.Module, call: Callable[..., Any], arguments: dict[str, object]
    ) -> None:
        super().__init__()
        self._orig_mod = module
        self.forward = call
        self._compile_again = functools.partial(torch.compile, **arguments)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object]]:
        return vars(self)["_compile_again"], (self._orig_mod,)

    def __getattr__(self, name: str) -> Any:
        inner = super().__getattr__("_orig_mod")
        return inner if name == "_orig_mod" else getattr(inner, name)


class Recorder:
    def __init__(self, catalog: Catalog, context: Context) -> None:
        self.catalog = catalog
        self.context = context
        self.baseline = global_settings.snapshot()
        self.backends = torch_private.backends()
        self.recordings: dict[Any, Recording] = {}
        self.problems: dict[Any, str] = {}
        self.calls = self.depth = self.resets = 0
        self.reported = time.monotonic()
        self.first_dtypes: dict[Any, Any] = {}

    def cuda(self) -> str:
        self.catalog.placement.wants_cuda = True
        return (
            "cuda"
            if torch.cuda.is_initialized() or os.environ.get("CUDA_VISIBLE_DEVICES")
            else StandInDevice("cpu")
        )

    def compile(self, model: Any = None, **arguments: object) -> Any:
        if model is None:
            return functools.partial(self.compile, **arguments)
        if arguments.pop("disable", False):
            return model
        if isinstance(model, type):
            model.__call__ = self.compile(model.__call__, **arguments)  # type: ignore[method-assign]
            return model

        def call(*args: Any, **kwargs: Any) -> object:
            return self.call(model, arguments, args, kwargs)

        is_module = isinstance(model, torch.nn.Module)
        standin = (
            CompiledModule(model, call, arguments) if is_module else functools.wraps(model)(call)
        )
        self.catalog.compiled[id(standin)] = (standin, model)
        return standin

    def optimize(
        self,
        backend: object = "inductor",
        *,
        nopython: bool = False,
        dynamic: object = None,
        **rest: object,
    ) -> Any:
        return functools.partial(self.compile, backend=backend, fullgraph=nopython, dynamic=dynamic)

    def reset(self) -> None:
        self.resets += 1

    def settings(self, arguments: dict[str, Any]) -> Settings:
        return global_settings.with_arguments(
            global_settings.changed_since(self.baseline), arguments, self.backends
        )

    def subject(self, model: object, args: Args) -> tuple[object, Args]:
        """A compiled method belongs with its object, and a module's forward is the module."""
        target = self.catalog.unwrap(model)
        name = getattr(target, "__name__", "")
        if args and isinstance(target, types.FunctionType):
            found = (
                vars(cls).get(key) for cls in type(args[0]).__mro__ for key in (name, "__call__")
            )
            if any(self.catalog.unwrap(method) is target for method in found):
                target = types.MethodType(target, args[0])
                args = args[1:]
        owner = getattr(target, "__self__", None)
        if (
            isinstance(owner, torch.nn.Module)
            and name == "forward"
            and not any(torch_private.module_hooks(owner))
        ):
            return owner, args
        return torch_private.called_module(target), args

    def call(self, model: Any, arguments: dict[str, Any], args: Args, kwargs: Kwargs) -> Any:
        if self.depth:  # Inside another compiled object, which is traced as a whole.
            return model(*args, **kwargs)
        self.depth += 1
        self.count_call()
        try:
            target, own_args = self.subject(model, args)
            settings = self.settings(arguments)
            key = self.key(target, settings, own_args, kwargs, id(arguments))
            if key not in self.recordings and len(self.recordings) < MOST_REPROS:
                self.recordings[key] = Recording(self.catalog, target, settings)
            recording = self.recordings.get(key)
            call = None
            if recording and key not in self.problems:
                try:
                    call = recording.before(own_args, kwargs)
                except Exception as error:
                    self.problems[key] = in_words(error)
            result = model(*args, **kwargs)
            if recording and call is not None:
                recording.after(call, result)
            return result
        finally:
            self.depth -= 1

    def count_call(self) -> None:
        self.calls += 1
        if time.monotonic() > self.reported + 1:
            self.reported = time.monotonic()
            write_atomically(
                self.context.path("tallies/main.now"), json.dumps(to_json(Moment(calls=self.calls)))
            )

    def key(
        self, target: Any, settings: Settings, args: Args, kwargs: Kwargs, compiled: int
    ) -> Any:
        """Dynamo keeps its state with the code, so compiling a function again continues the same
        sequence of calls. Another dtype, though, makes another repro."""
        code = getattr(target, "__func__", target)
        owner = getattr(target, "__self__", None)
        identity = id(code), id(owner), repr(settings), self.resets
        dtypes = tuple(str(slot.value.dtype) for slot in tensor_slots(walk([args, kwargs], "call")))
        return identity, self.first_dtypes.setdefault((compiled, identity), dtypes)

    def install(self) -> None:
        handlers: dict[Kind, Function] = {
            "compile": lambda real, *args, **kwargs: self.compile(*args, **kwargs),
            "optimize": lambda real, *args, **kwargs: self.optimize(*args, **kwargs),
            "reset": lambda real: self.reset(),
        }
        Interceptor(handlers).install()
        modules.note_constructions()
        for name in ("assert_close", "assert_allclose"):
            setattr(torch.testing, name, lambda *args, **kwargs: None)
        if not torch.cuda.is_available():
            without_gpu.load_onto_cpu(torch)
            vars(torch.cuda).update(
                {name: without_gpu.STAND_INS[name] for name in without_gpu.ANSWERS}
            )


def record_script(job: RecordScript, context: Context) -> RecordedScript:
    script = job.script
    torch_private.import_compiler()
    if not context.stock:  # A script that calls inductor or AOTInductor itself compiles even now.
        shortcuts.keep_graph_caches_in(context.path("graphs"))
    torch.set_num_threads(1)
    os.environ["TMPDIR"] = str(context.temporary_folder)
    torch_private.before_saving(writes.assist(context).before_writing).start()
    if not context.gpu:
        # Enough to learn the arguments of any kernels of its own.
        os.environ["TRITON_INTERPRET"] = "1"
    tree = syntax.parse(script.text, script.path)
    rewrite.number_lambdas(tree)
    args = script.args if context.gpu else without_gpu.on_cpu(script.args)
    os.chdir(os.path.dirname(script.path))
    namespace = main.become_main(script, args)
    catalog = Catalog(tree, namespace)
    recorder = Recorder(catalog, context)
    catalog.placement.wants_cuda = args != script.args
    device = (
        ReplaceCuda("__cuda__()")
        if context.gpu
        else without_gpu.WithoutGpu("__cuda__()", script.pretend_gpu)
    )

    def compiled(tree: ast.AST, path: str) -> types.CodeType:
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)  # type: ignore[call-overload,no-any-return]

    vars(builtins)["__cuda__"] = recorder.cuda
    without_gpu.rewrite_imports(
        lambda text, path: compiled(device.visit(syntax.parse(text, path)), path)
    )
    code = compiled(rewrite.ForRecording().visit(device.visit(copy.deepcopy(tree))), script.path)
    recorder.install()
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy")
    hooks: dict[str, Any] = {
        "__decorate__": catalog.decorate,
        "__build_class__": catalog.build_class,
    }
    hooks |= {"__transformed__": catalog.transformed, "__placed__": catalog.placement.made}
    namespace["__builtins__"] = {**vars(builtins), **hooks}
    seed_everything(0)  # So that a script which sets no seed gives the same bundle each time.
    reads = ReadLog(context)
    reads.start()
    reads.follow_torch(torch)
    failure = None
    context.enter(Stage.EAGER)
    try:
        exec(code, namespace)
        if not recorder.recordings:
            main.run_tests_or_main(namespace)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            failure = describe_error(error)
    context.enter(Stage.DONE)
    recorder.depth += 1
    notes = [
        f"The script assigns to {name}, which the bundle does not repeat."
        for name in rewrite.patched_attributes(tree)
    ]
    if failure and failure.type not in ("SystemExit", "AssertionError"):
        notes.append(f"The script stopped early, with {failure.type}.")
    catalog.placement.wants_cuda &= not without_gpu.names_cpu(script.args)
    called = [
        key
        for key, recording in recorder.recordings.items()
        if recording.calls or key in recorder.problems
    ]
    repros = [
        write_repro(context, recorder, key, number, notes) for number, key in enumerate(called)
    ]
    return RecordedScript(repros, catalog.placement.wants_cuda)


def write_repro(
    context: Context, recorder: Recorder, key: object, number: int, notes: list[str]
) -> RecordedRepro:
    recording = recorder.recordings[key]
    if key in recorder.problems:
        return RecordedRepro(problem=recorder.problems[key])
    try:
        bundle = recording.bundle("Recorded from a script by repromatrix.")
        bundle.meta["notes"] = notes
        if recorder.catalog.placement.wants_cuda or recording.used_gpu:
            bundle.meta["reported_on"] = {"device": "cuda"}
        bundle.write(context.path(str(number)))
    except Refusal as refusal:
        return RecordedRepro(problem=str(refusal))
    return RecordedRepro(number, bundle.outputs)
