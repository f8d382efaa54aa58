"""`repromatrix.capture`: save a model from inside a running program."""

from __future__ import annotations

import ast
import os
import sys
import tempfile
import tokenize
import warnings
from pathlib import Path
from typing import Any

import torch

from ...core import syntax
from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from ...core.flags import Settings
from ...core.jobs import ProgramSpec
from .. import torch_private
from ..bundles.codec import StoredCall
from ..bundles.program import Program
from . import global_settings
from .catalog import Catalog
from .check import differing_outputs
from .exported import ExportRecording
from .recording import Recording, undisturbed

ROUTES = ("export", "classes")


def main_catalog() -> Catalog:
    """Classes defined in the running script are quoted in model.py."""
    namespace = vars(sys.modules["__main__"])
    try:
        with tokenize.open(namespace["__file__"]) as file:
            return Catalog(syntax.parse(file.read()), namespace)
    except (KeyError, OSError, SyntaxError):
        return Catalog(ast.Module([], []), namespace)


def write_checked(
    recording: Recording | ExportRecording, path: Path, title: str, backward: bool
) -> list[str]:
    """Returns the results in which the bundle, in eager, differs from what was recorded."""
    bundle = recording.bundle(title)
    for call in bundle.calls:  # The backward pass, if there is to be one, has not happened yet.
        if backward and call["grad"] == "enabled" and recording.differentiable:
            call["grad"] = "backward"
    meta = bundle.meta
    device = "cuda" if recording.used_gpu else "cpu"
    meta["reported_on"] = {"torch": str(torch.__version__), "device": device}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".capture") as scratch:
        bundle.write(folder := Path(scratch, "bundle"))
        spec = ProgramSpec(
            str(folder), device, "native", meta["settings"], meta.get("train", False), meta["grad"]
        )
        search = list(sys.path)
        bytecode = sys.dont_write_bytecode
        try:
            with undisturbed():
                differing = differing_outputs(Program(spec), bundle.outputs)
        except Exception as error:
            raise Refusal(f"the bundle does not run ({type(error).__name__}: {error})") from error
        finally:
            sys.path[:] = search
            sys.dont_write_bytecode = bytecode
        folder.replace(path)
    return differing


class Capture:
    """Writes the bundle once enough calls were made.

    As a context manager it also does on leaving.
    """

    def __init__(
        self, module: torch.nn.Module, to: Path, calls: int, route: str, settings: Settings
    ) -> None:
        self.module = module
        self.path = to
        self.calls = calls
        self.route = route
        self.settings = settings
        self.done = self.busy = False
        self.recording: Recording | ExportRecording | None = None
        self.call: StoredCall | None = None

        def before(module: object, args: Args, kwargs: Kwargs) -> None:
            self.guarded(self.before, args, kwargs)

        def after(module: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
            self.guarded(self.after, result)

        before.belongs_to_capture = after.belongs_to_capture = True  # type: ignore[attr-defined]
        self.hooks = [
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            module.register_forward_hook(after, with_kwargs=True),
        ]

    def guarded(self, step: object, *details: object) -> None:
        if not self.busy:  # Tracing calls the module too.
            torch.compiler.disable(self.perform)(step, *details)

    def perform(self, step: Any, *details: object) -> None:
        self.busy = True
        try:
            step(*details)
        except Refusal as refusal:
            self.detach()
            raise RuntimeError(f"repromatrix.capture: {refusal}") from refusal
        finally:
            self.busy = False

    def before(self, args: Args, kwargs: Kwargs) -> None:
        if self.recording is None:
            settings = {
                **global_settings.changed_since(global_settings.defaults()),
                **self.settings,
            }
            if self.route == "export":
                self.recording = ExportRecording(
                    self.module,
                    {k: v for k, v in settings.items() if global_settings.is_plain_data(v)},
                )
            else:
                self.recording = Recording(main_catalog(), self.module, settings)
        self.call = self.recording.before(args, kwargs)

    def after(self, result: Any) -> None:
        assert self.recording is not None
        if self.call is not None:
            self.recording.after(self.call, result)
        self.calls -= 1
        if not self.calls:
            self.finish()

    def detach(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def finish(self) -> None:
        self.detach()
        if self.done:
            return
        if self.recording is None or not self.recording.calls:
            raise Refusal(
                "the module was not called. Call it as module(...), not as module.forward(...)."
            )
        title = f"{type(self.module).__name__}, captured by repromatrix."
        try:
            differing = write_checked(self.recording, self.path, title, backward=True)
        except Refusal as refusal:
            raise Refusal(f"{refusal}. Try the other route.") from refusal
        if differing:
            warnings.warn(
                "repromatrix.capture: in eager, the bundle differs from your "
                f"program in {differing[0]}",
                stacklevel=2,
            )
        self.done = True

    def __enter__(self) -> Capture:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.detach()
        if kind is None:
            self.perform(self.finish)


def capture(
    model: torch.nn.Module,
    to: str | os.PathLike[str],
    *,
    submodule: str = "",
    calls: int = 1,
    route: str = "export",
    settings: Settings | None = None,
) -> Capture:
    """Save a model, or one submodule, as a bundle with the real tensors of its next calls.

    route="export" writes source that needs only torch, frozen to what those calls did.
    route="classes" builds the real classes, and pins their packages in the bundle's requirements.
    `settings` is a flag set for repro.yaml, such as {"mode": "max-autotune"}.
    """
    model = torch_private.uncompiled(model)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"capture takes an nn.Module, not a {type(model).__name__}; wrap the function in one"
        )
    if route not in ROUTES:
        raise ValueError(f"route must be one of {ROUTES}, not {route!r}")
    if calls < 1:
        raise ValueError("calls must be at least 1")
    if Path(to).exists():
        raise FileExistsError(f"{to} exists already; remove it or choose another folder")
    return Capture(
        torch_private.uncompiled(model.get_submodule(submodule)),
        Path(to).absolute(),
        calls,
        route,
        settings or {},
    )
