"""Every call of torch's private API, and every workaround for a particular release, is in this
package.

This module only asks torch things. What patches torch to save time is in `shortcuts`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch.fx import GraphModule
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map

from ...core.call import Args, Kwargs
from ...core.evidence import Compilation
from ...core.failures import Unavailable
from ...core.flags import CONFIGS, Settings, config_of

__all__ = ["DispatchMode", "tree_leaves", "tree_map"]

MARKS = {
    "_dynamo_dynamic_indices": "mark_dynamic",
    "_dynamo_weak_dynamic_indices": "maybe_mark_dynamic",
}
MARKS |= {"_dynamo_static_indices": "mark_static", "_dynamo_unbacked_indices": "mark_unbacked"}
MARKS["_dynamo_strict_unbacked_indices"] = "strict_unbacked"
INTERPRETER = f"{__name__}.triton_interpreter"
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}
TRANSFORM = "a transform of torch.func"
Overload = Any


class DispatchMode(TorchDispatchMode):
    """Sees every operation below autograd and autocast."""

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

        def __enter__(self) -> Any: ...

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled under these modes, and the guard costs time on every operation.
        return False

    def __torch_dispatch__(
        self, func: Overload, classes: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # The gradient of sgn is a tensor of zeros with no memory, and reading it below autograd is
        # a segfault.
        # Compiled code has the same fault: https://github.com/pytorch/pytorch/issues/197067
        real = (
            torch.ops.aten.zeros.default
            if func is torch.ops.aten._efficientzerotensor.default
            else func
        )
        return self.dispatch(real, args, kwargs or {})

    def dispatch(self, func: Overload, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError


def is_lazy(tensor: object) -> bool:
    """Whether it belongs to a lazy layer that has not been called yet."""
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def fills_new_memory() -> bool:
    return bool(torch.utils.deterministic.fill_uninitialized_memory)


def outside_modes() -> Any:
    return _disable_current_modes()


def schema(func: Overload) -> Any:
    return func._schema


def operator_count() -> int:
    return len(torch._C._dispatch_get_all_op_names())


def version_counter(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def module_members(module: torch.nn.Module) -> Iterator[tuple[str, object, dict[str, Any]]]:
    """Yield a module's parameters, buffers, children and own attributes, each with the table
    holding it.
    """
    for table in (module._parameters, module._buffers, module._modules):
        for name, value in table.items():
            yield name, value, table
    for name, value in vars(module).items():
        # The other attributes of a traced module are its graph and the compiler's notes.
        if name not in MODULE_BOOKKEEPING and (
            isinstance(value, torch.Tensor) or not isinstance(module, GraphModule)
        ):
            yield name, value, vars(module)


def eager_fields(module: torch.nn.Module) -> dict[str, object]:
    """All of a module's attributes, as they were before `module.compile()`."""
    return {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}


def compiled_parts(module: torch.nn.Module) -> list[object]:
    """Where torch.compile may have been applied to a module as a whole."""
    return [module, vars(module).get("_compiled_call_impl"), vars(module).get("forward")]


def buffer_names(module: torch.nn.Module) -> set[str]:
    return set(module._buffers)


def module_hooks(module: torch.nn.Module) -> Iterator[tuple[str, object, bool]]:
    """Yield the method that registers each hook, the hook,
    and whether it takes keyword arguments.
    """
    for kind in ("forward_pre", "forward"):
        for key, hook in getattr(module, f"_{kind}_hooks").items():
            yield (
                f"register_{kind}_hook",
                hook,
                key in getattr(module, f"_{kind}_hooks_with_kwargs"),
            )
    for hook in module._backward_pre_hooks.values():
        yield "register_full_backward_pre_hook", hook, False
    for hook in module._backward_hooks.values():
        yield (
            "register_full_backward_hook"
            if module._is_full_backward_hook
            else "register_backward_hook",
            hook,
            False,
        )


def called_module(target: Any) -> Any:
    """The module behind `module.__call__` or what `module.compile()` passes on; otherwise the
    target.
    """
    owner = getattr(target, "__self__", None)
    if isinstance(owner, torch.nn.Module) and target.__name__ in (
        "_call_impl",
        "_wrapped_call_impl",
    ):
        return owner
    return target


def uncompiled(target: Any) -> Any:
    """What was handed to torch.compile, if the target is its result."""
    if isinstance(target, dynamo().eval_frame.OptimizedModule):
        return target._orig_mod
    while hasattr(target, "_torchdynamo_orig_callable") and not isinstance(target, torch.nn.Module):
        target = target._torchdynamo_orig_callable
    return target


def unwrapped(value: object) -> Any:
    """The user's own module or function within what torch.compile and DistributedDataParallel put
    around it.
    """
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(value.module)
    if isinstance(value, torch.nn.Module):
        return (
            unwrapped(value._modules["_orig_mod"])
            if type(value).__name__ == "OptimizedModule"
            else value
        )
    if isinstance(value, types.FunctionType) and "_torchdynamo_orig_callable" in vars(value):
        # functools.wraps copies the mark to a user's own wrapper, whose code must stay.
        home = value.__globals__.get("__name__", "")
        if home.startswith(("torch._dynamo.", f"{__name__.partition('.')[0]}.")):
            return unwrapped(vars(value)["_torchdynamo_orig_callable"])
    if (
        isinstance(value, types.FunctionType)
        and value.__globals__.get("__name__") == "torch._dynamo.external_utils"
    ):
        # A frame to trace.
        return unwrapped(vars(value)["__wrapped__"]) if "__wrapped__" in vars(value) else value
    return value


def foreign_modes() -> str | None:
    """What is in force around the caller that a run in another thread would lack."""
    modes = [
        *torch.overrides._get_current_function_mode_stack(),
        *_get_current_dispatch_mode_stack(),
    ]
    names = [
        type(mode).__name__ for mode in modes if not isinstance(mode, (DeviceContext, DispatchMode))
    ]
    if torch._C._functorch.peek_interpreter_stack() is not None:
        names.append(TRANSFORM)
    return names[0] if names else None


def in_dual_level() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its forward-mode derivative."""
    tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent
    if tangent is not None and tangent._is_zerotensor():  # It has no memory to read.
        return torch.zeros(tangent.shape, dtype=tangent.dtype, device=tangent.device)
    return tangent


def outside_transforms() -> types.FrameType | None:
    """The frame that applies the outermost transform of torch.func that this thread is in."""
    frame: types.FrameType | None = sys._getframe()
    found = None
    while frame:
        if frame.f_globals.get("__name__", "").startswith("torch._functorch."):
            found = frame.f_back
        frame = frame.f_back
    return found


def repeats_a_call() -> bool:
    """Whether this thread is in a checkpoint's repetition of a forward pass, or under compiled
    autograd.
    """
    if backward_pass() is None:
        return False
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
            "torch.utils.checkpoint",
            "recompute_fn",
        ):
            return True
        frame = frame.f_back
    return has_compiled_autograd()


def backward_pass() -> int | None:
    """Identifies the one that this thread is in."""
    return None if (task := torch._C._current_graph_task_id()) < 0 else int(task)


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_is_asked(node: object) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # Its way of saying yes for a leaf that was given to autograd.grad.
        return True


def nodes_made_from_now() -> Callable[[Any], bool]:
    first = torch.autograd._get_sequence_nr()
    # Leaves have the largest.
    return lambda node: node is not None and first <= node._sequence_nr() < 1 << 62


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def before_saving(listener: Callable[[object], None]) -> Any:
    """A patch that tells of each file that torch.save is about to write from C++."""
    open_writer = torch.serialization._open_zipfile_writer

    def announce_and_open(target: object) -> object:
        listener(target)
        return open_writer(target)

    return mock.patch.object(torch.serialization, "_open_zipfile_writer", announce_and_open)


def is_freezing() -> bool:
    return bool(getattr(sys.modules.get("torch._inductor.config"), "freezing", False))


def compiled_autograd_ran() -> bool:
    return "torch._dynamo" in sys.modules and bool(dynamo().utils.counters.get("compiled_autograd"))


def has_compiled_autograd() -> bool:
    """Whether a backward pass is likely to run under it."""
    return bool(getattr(dynamo().config, "compiled_autograd", False)) or compiled_autograd_ran()


def is_compiler_bookkeeping(name: str) -> bool:
    return name.startswith(("_dynamo", "_torchdynamo", "_is_torch_compile", "__"))


def shape_marks(tensor: torch.Tensor) -> dict[str, list[object]]:
    marks = {
        mark: sorted(getattr(tensor, name))
        for name, mark in MARKS.items()
        if getattr(tensor, name, None)
    }
    ranges = getattr(tensor, "_dynamo_dynamic_range", ())
    if bounds := [
        [one.dim, one.min, one.max] for one in ranges if (one.min, one.max) != (None, None)
    ]:
        marks["bounds"] = sorted(bounds, key=lambda bound: bound[0])
    if address := getattr(tensor, "_dynamo_static_input_type", None):
        marks["static_address"] = [address == "guarded"]
    return marks


def mark_statements(name: str, marks: dict[str, list[Any]]) -> list[str]:
    """Workers execute the very text that an exported script shows."""
    bounds = {dim: f", min={low!r}, max={high!r}" for dim, low, high in marks.get("bounds", ())}
    forms: dict[str, Callable[[Any], str]] = {
        "mark_dynamic": lambda dim: f"mark_dynamic({name}, {dim!r}{bounds.get(dim, '')})",
        "maybe_mark_dynamic": lambda dim: f"maybe_mark_dynamic({name}, {dim!r})",
        "mark_static": lambda dim: f"mark_static({name}, {dim!r})",
        "mark_unbacked": lambda dim: f"decorators.mark_unbacked({name}, {dim!r})",
        "strict_unbacked": lambda dim: f"decorators.mark_unbacked({name}, {dim!r}, strict=True)",
        "static_address": lambda guard: f"mark_static_address({name}, guard={guard!r})",
    }
    return [
        f"torch._dynamo.{form(value)}"
        for mark, form in forms.items()
        for value in marks.get(mark, ())
    ]


def apply_shape_marks(tensor: torch.Tensor, marks: dict[str, list[object]]) -> None:
    exec("\n".join(mark_statements("tensor", marks)), {"torch": torch, "tensor": tensor})


def has_default_device() -> bool:
    """Whether the program chose where new tensors go, by `set_default_device` or
    `with torch.device(...)`.
    """
    return any(
        type(mode).__name__ == "DeviceContext"
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def has_xpu() -> bool:
    return bool(getattr(torch._C, "_has_xpu", False))


def interpret_triton() -> None:
    if not optional("triton.runtime.interpreter", "interpreter_semantic"):
        raise Unavailable(
            "triton-interpreter needs Triton 3.4 or later, "
            "which comes with torch 2.8 or later on Linux"
        )
    import_compiler()
    importlib.import_module(INTERPRETER).install()


def inductor_is_interpreted() -> bool:
    return INTERPRETER in sys.modules and bool(
        sys.modules[INTERPRETER].install.cache_info().currsize
    )


def is_triton_kernel(value: object) -> bool:
    return any(kind.__name__ == "KernelInterface" for kind in type(value).__mro__)


def dynamo() -> Any:
    return importlib.import_module("torch._dynamo")


def plain_call(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)


@functools.cache
def untraced_call() -> Callable[..., Any]:
    """Does what `plain_call` does, with dynamo switched off for all that it calls."""
    untraced: Callable[..., Any] = dynamo().disable(plain_call)
    return untraced


def optional(module: str, name: str) -> Any:
    """A class or function that only some releases have."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def import_compiler() -> None:
    for module in (
        "_dynamo",
        "_inductor.compile_fx",
        "_inductor.codegen.cpp",
        "_functorch.aot_autograd",
    ):
        importlib.import_module(f"torch.{module}")


def config_values() -> Settings:
    """All compiler options of this release, under the names that flag sets use."""
    values = {}
    for prefix, name in CONFIGS.items():
        module = importlib.import_module(name)
        for key in list(module._config):
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Merely reading a deprecated option warns.
                value = functools.reduce(getattr, key.split("."), module)
                values[prefix + key] = (
                    copy.copy(value) if isinstance(value, (dict, list, set)) else value
                )
    return values


def config_defaults() -> Settings:
    defaults = {}
    for prefix, name in CONFIGS.items():
        module = importlib.import_module(name)
        for key, entry in module._config.items():
            if not hasattr(entry, "default"):  # Before 2.6 the entries are bare values.
                defaults[prefix + key] = module._default[key]
            elif getattr(entry, "alias", None) is None and getattr(entry, "justknob", None) is None:
                defaults[prefix + key] = entry.default
    return defaults


def config_owner(key: str) -> tuple[Any, str]:
    module, name = config_of(key)
    return importlib.import_module(module), name


def has_config(key: str) -> bool:
    module, name = config_owner(key)
    return name in module._config


def mode_options(mode: str) -> Settings | None:
    modes = importlib.import_module("torch._inductor").list_mode_options()
    return dict(modes[mode]) if mode in modes else None


def backends() -> list[str]:
    return list(torch.compiler.list_backends(exclude_tags=()))


def lookup_backend(name: str) -> Any:
    return dynamo().lookup_backend(name)


def kernels_generated() -> int:
    return int(importlib.import_module("torch._inductor.metrics").generated_kernel_count)


def clear_counters() -> None:
    if "torch._dynamo" in sys.modules:
        dynamo().utils.counters.clear()
    if INTERPRETER in sys.modules:
        sys.modules[INTERPRETER].launches[0] = 0


def compile_counters() -> Compilation:
    counters = dynamo().utils.counters
    reasons = [*counters["graph_break"], *counters["unimplemented"]]
    failed = counters["frames"]["total"] - counters["frames"]["ok"]
    is_at_limit = any(
        re.search(r"(recompile|cache_size)[ _]limit", reason, re.I) for reason in reasons
    )
    first_lines = dict.fromkeys(str(reason).strip().split("\n")[0][:200] for reason in reasons)
    passes = {
        name: int(count)
        for name, count in sorted(counters["inductor"].items())
        if "cache" not in name
    }
    launches = sys.modules[INTERPRETER].launches[0] if inductor_is_interpreted() else None
    return Compilation(
        code_digest=None,
        graphs=counters["stats"]["unique_graphs"],
        frames=counters["frames"]["total"],
        suppressed_errors=bool(dynamo().config.suppress_errors and failed > 0),
        graph_breaks=sum(counters["graph_break"].values()),
        fallback_frames=failed,
        recompile_limit=is_at_limit,
        break_reasons=list(first_lines)[:5],
        passes=passes,
        launches=launches,
    )


def same(eager: torch.Tensor, compiled: torch.Tensor, reference: object) -> bool:
    return bool(
        dynamo().utils.same(
            eager, compiled, fp64_ref=reference, log_error=lambda *args, **kwargs: None
        )
    )


def compiler_bisector() -> Any:
    return optional("torch._inductor.compiler_bisector", "CompilerBisector")


def overhear_generated_code(receive: Callable[[str], object]) -> None:
    """Pass on the source of each module that inductor loads from now on.

    Python reports it, so torch is untouched.
    """
    cache = os.environ["TORCHINDUCTOR_CACHE_DIR"]

    def hook(event: str, details: tuple[object, ...]) -> None:
        if (
            event == "compile"
            and str(details[1]).startswith(cache)
            and isinstance(details[0], bytes)
            and b"def call(" in details[0]
        ):
            receive(details[0].decode())

    sys.addaudithook(hook)


def can_build_a_kernel(folder: Path) -> bool:
    """Tell code that inductor generated wrongly from a C++ compiler that cannot build anything."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    dynamo().reset()
    return builds_a_kernel()


def builds_a_kernel() -> bool:
    unique = 2 + os.getpid()  # So that no library already loaded in this process can answer.
    try:
        torch.compile(lambda x: x * unique)(torch.ones(64, dtype=torch.float32, device="cpu"))
    except Exception:
        return False
    return True


def vector_isa() -> str:
    pick = optional("torch._inductor.cpu_vec_isa", "pick_vec_isa") or optional(
        "torch._inductor.codecache", "pick_vec_isa"
    )
    return str(pick())


def backward_nodes(results: list[torch.Tensor]) -> set[Any]:
    """All that a backward pass from these would run."""
    found = set()
    pending = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def is_users_backward(node: Any) -> bool:
    """Whether it is that of an autograd.Function, in Python or in C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def is_unused(storage: Any) -> Callable[[], bool]:
    """Tells whether every tensor on this storage is gone."""
    expired: Callable[[], bool] = torch.multiprocessing.reductions.StorageWeakRef(storage).expired
    return expired
