"""The one place that hooks the ways into the compiler.

Watching, recording and the eager side subscribe to it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch

Function = Callable[..., Any]
Kind = Literal[
    "compile",
    "compile_in_place",
    "optimize",
    "apply",
    "copy",
    "trace",
    "compile_graph",
    "compile_boxed_graph",
    "compile_ahead",
    "load",
    "export",
    "decompose",
    "unlift",
    "save_export",
    "load_export",
    "reset",
    "transform",
    "jvp",
    "vjp",
]
# Torch compiles for its own ends too, as in eager torch.cond. Only these parts of it act for the
# user.
ACTS_FOR_USER = (
    "torch.nn.modules.module",
    "torch.serialization",
    "torch._dynamo.repro.",
    "torch._inductor.test_case",
)
TRANSFORMS = ("grad", "grad_and_value", "vmap", "jacrev", "jacfwd", "hessian", "functionalize")
# By module, and then by name within it.
ENTRY_POINTS: dict[str, dict[str, Kind]] = {
    "torch": {
        "compile": "compile",
        "nn.Module.compile": "compile_in_place",
        "compiler.reset": "reset",
        "vmap": "transform",
    },
    "torch._dynamo": {"optimize": "optimize", "optimize_assert": "optimize", "reset": "reset"},
    "torch._dynamo.eval_frame": {
        "optimize": "optimize",
        "optimize_assert": "optimize",
        "OptimizedModule.__init__": "copy",
        "_TorchDynamoContext.__call__": "apply",
        "OptimizeContext.__call__": "apply",  # Only some releases override it.
    },
    "torch._inductor": {
        "compile": "compile_graph",
        "standalone_compile": "compile_graph",
        "aoti_compile_and_package": "compile_ahead",
        "aot_compile": "compile_ahead",
        "aoti_load_package": "load",
    },
    "torch._inductor.compile_fx": {
        "compile_fx": "compile_graph",
        "compile_fx_inner": "compile_boxed_graph",
    },
    "torch._inductor.package": {"load_package": "load"},
    "torch._export": {"aot_compile": "compile_ahead", "aot_load": "load"},
    "torch.export": {
        "export": "export",
        "export_for_training": "export",
        "ExportedProgram.run_decompositions": "decompose",
        "ExportedProgram.module": "unlift",
        "save": "save_export",
        "load": "load_export",
    },
    "functorch.compile": {"aot_function": "trace", "aot_module": "trace"},
    "torch.func": {**dict.fromkeys(TRANSFORMS, "transform"), "jvp": "jvp", "vjp": "vjp"},
}


def acts_for_user(caller: types.FrameType) -> bool:
    module = caller.f_globals.get("__name__", "")
    return bool(module.partition(".")[0] != "torch" or module.startswith(ACTS_FOR_USER))


class Interceptor:
    """Hands the user's calls to a handler of their kind, with torch's own function as the first
    argument.

    Where several are installed, only the latest gets a call.
    """

    def __init__(
        self, handlers: Mapping[Kind, Function], is_active: Callable[[], bool] = lambda: True
    ) -> None:
        self.handlers = handlers
        self.is_active = is_active
        self.undo = contextlib.ExitStack()

    def patches(self) -> dict[str, Callable[[types.ModuleType], None]]:
        """Returns the patches by module, for a caller that applies each once the program has
        imported that, and no sooner.
        """
        wanted = (
            name
            for name, entries in ENTRY_POINTS.items()
            if self.handlers.keys() & entries.values()
        )
        return {name: functools.partial(self.patch_module, ENTRY_POINTS[name]) for name in wanted}

    def install(self) -> None:
        """Installs the hooks in the modules that have been imported."""
        for name, patch in self.patches().items():
            if module := sys.modules.get(name):
                patch(module)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self.undo:
            self.install()
            yield

    def patch_module(self, entries: dict[str, Kind], module: types.ModuleType) -> None:
        for path, kind in entries.items():
            if kind not in self.handlers:
                continue
            owner_path, _, name = path.rpartition(".")
            owner = operator.attrgetter(owner_path)(module) if owner_path else module
            current = (
                vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name, None)
            )
            if current:
                self.undo.callback(setattr, owner, name, current)
                setattr(
                    owner,
                    name,
                    self.entry(getattr(current, "intercepts", current), self.handlers[kind]),
                )

    def entry(self, real: Function, handler: Function) -> Function:
        @functools.wraps(real)
        def entry(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_dynamo_compiling():  # Dynamo could not trace what follows.
                return real(*args, **kwargs)
            if acts_for_user(sys._getframe(1)) and self.is_active():
                return handler(real, *args, **kwargs)
            return real(*args, **kwargs)

        vars(entry)["intercepts"] = real
        return entry
