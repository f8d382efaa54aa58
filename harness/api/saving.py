"""Writing a call that was judged as a bundle."""

from __future__ import annotations

import ast
import linecache
import shutil
import types
from pathlib import Path
from typing import Any

import torch

from ..core import syntax
from ..core.call import Call
from ..core.failures import Refusal, in_words
from ..core.files import is_users
from ..core.flags import Settings
from ..engine import torch_private
from ..engine.live_calls import routing
from ..engine.live_calls.aside import Side, judging_lock, on_side, silenced, unnoticed
from ..engine.live_calls.call_case import CallCase
from ..engine.live_calls.snapshot import CallObjects, Snapshot
from ..engine.recording import global_settings
from ..engine.recording.capture import write_checked
from ..engine.recording.catalog import Catalog
from ..engine.recording.exported import ExportRecording
from ..engine.recording.recording import Recording
from ..engine.sides.modes import for_judging, in_modes
from ..engine.torch_private.entry_points import name_of

LOST_WITH_GPU = (
    "after that error, this process can no longer read the GPU's memory. "
    "Use `repromatrix run` on the script"
)
BEYOND_BUNDLES = (
    "a bundle holds no forward-mode or higher-order derivatives; give `repromatrix run` a script"
)
TORCHS_BACKENDS = ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition", "cudagraphs")


class Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> object:
        return self.function(*args, **kwargs)


def catalog_of(snapshot: Snapshot, backend: object) -> Catalog:
    """The file or notebook in which the call's own code begins is quoted.

    Other modules are copied or pinned.
    """
    functions = [code for code in (*snapshot.code, backend) if isinstance(code, types.FunctionType)]
    namespace = next(
        (function.__globals__ for function in functions if is_users(function.__globals__)), {}
    )
    files = dict.fromkeys(
        function.__code__.co_filename for function in functions if function.__globals__ is namespace
    )
    body = [node for file in files for node in syntax.parse("".join(linecache.getlines(file))).body]
    compiled = {
        id(kept): (kept, inner)
        for kept in snapshot.kept
        if (inner := torch_private.unwrapped(kept)) is not kept
    }
    return Catalog(ast.Module(body, []), namespace, compiled)


class KeptCall:
    def __init__(
        self, snapshot: Snapshot, case: CallCase, backward: bool, arguments: dict[str, Any]
    ) -> None:
        """Made while the call's settings are still in force."""
        self.snapshot = snapshot
        self.modes = case.modes
        self.random = case.random
        self.backward = backward
        self.appendix = ""  # For the end of model.py.
        changed = global_settings.changed_since(global_settings.defaults())
        self.settings = global_settings.with_arguments(changed, arguments, TORCHS_BACKENDS)

    def parts_of(self, copy: CallObjects) -> tuple[object, list[Call], Settings]:
        """The program, its calls and its settings."""
        return copy.target, [Call(copy.args, copy.kwargs)], self.settings

    def save(self, path: Path) -> None:
        """Saves the call from its source if that can be quoted, since only that shows dynamo's
        bugs.

        Otherwise as a trace.
        """
        problems = []
        existed = path.exists()
        for route in ("from its source", "as a trace"):
            try:
                with judging_lock, routing.diversion, on_side(Side.EAGER), unnoticed(), silenced():
                    differing = self.write(path, traced=route == "as a trace")
            except Exception as error:
                problems += [f"{route}, {in_words(error)}"]
                continue
            if not differing:
                with (path / "model.py").open("a", encoding="utf-8") as file:
                    file.write(self.appendix)
                return
            shutil.rmtree(path)
            if existed:
                path.mkdir()
            problems += [f"{route}, it gives another {differing[0]} in eager"]
        raise RuntimeError(f"no bundle can be saved: {'; '.join(problems)}")

    def recording_of(
        self, target: Any, settings: Settings, traced: bool
    ) -> Recording | ExportRecording:
        if not traced:
            return Recording(catalog_of(self.snapshot, settings.get("backend")), target, settings)
        if unwritten := [
            key for key, value in settings.items() if not global_settings.is_plain_data(value)
        ]:
            raise Refusal(f"its own {unwritten[0]} cannot be written")
        return ExportRecording(
            target if isinstance(target, torch.nn.Module) else Function(target), settings
        )

    def write(self, path: Path, traced: bool) -> list[str]:
        with in_modes(for_judging(self.modes)), self.snapshot.copy() as copy:
            program, calls, settings = self.parts_of(copy)
            target = torch_private.called_module(program)
            recording = self.recording_of(target, settings, traced)
            self.random.restore()
            with in_modes(self.modes):
                for args, kwargs in calls:
                    stored = recording.before(args, kwargs)
                    assert stored is not None
                    recording.after(stored, target(*args, **kwargs))
            return write_checked(
                recording, path, f"{name_of(target)}, saved by repromatrix.", self.backward
            )


class KeptSides(KeptCall):
    """Its snapshot is one of `LiveSides`, which may have several calls and a hand-written
    candidate.
    """

    def parts_of(self, copy: CallObjects) -> tuple[object, list[Call], Settings]:
        program, *candidate = copy.target
        if not candidate:
            return program, copy.args, self.settings
        # Whether kernels are interpreted is for the device axis to say.
        variables = {
            name: value
            for name, value in self.settings.get("env", {}).items()
            if name != "TRITON_INTERPRET"
        }
        others = {key: value for key, value in self.settings.items() if key != "env"}
        return (
            program,
            copy.args,
            {**others, **({"env": variables} if variables else {}), "candidate": candidate[0]},
        )
