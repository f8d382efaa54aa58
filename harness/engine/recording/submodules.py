"""The parts of a model, each as a bundle with the inputs that it got.

One of them may fail alone.
"""

from __future__ import annotations

import contextlib
import linecache
import sys
from typing import Any

import torch

from ...core import syntax
from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from ...core.files import is_users
from ...core.jobs import RecordSubmodules
from ...core.protocol import Context
from ..bundles.codec import StoredCall
from ..bundles.program import Program
from ..bundles.run import Run
from ..sides import settings
from .catalog import Catalog
from .recording import Recording

MOST_PARTS = 12


def namespace_of(module: torch.nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(module).__module__])


def own_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The first of each class that the user wrote.

    Torch's own layers can be traced, which cuts finer.
    """
    by_class: dict[type, torch.nn.Module] = {}
    for module in model.modules():
        if module is not model and is_users(namespace_of(module)):
            by_class.setdefault(type(module), module)
    return sorted(by_class.values(), key=lambda module: len(list(module.modules())))[:MOST_PARTS]


class PartRecorder:
    """Records the first call of a module, and quotes the file in which its class is defined."""

    def __init__(self, module: torch.nn.Module) -> None:
        namespace = namespace_of(module)
        tree = syntax.parse("".join(linecache.getlines(namespace["__file__"])))
        self.name = type(module).__name__
        self.recording = Recording(Catalog(tree, namespace), module, {})
        self.call: StoredCall | None = None
        self.hooks = [
            module.register_forward_pre_hook(self.hook(self.before), with_kwargs=True),
            module.register_forward_hook(self.hook(self.after), with_kwargs=True),
        ]

    @staticmethod
    def hook(method: Any) -> Any:
        def call(module: object, *details: object) -> None:
            with contextlib.suppress(Refusal):
                method(*details)

        call.belongs_to_capture = True  # type: ignore[attr-defined]
        return call

    def before(self, args: Args, kwargs: Kwargs) -> None:
        self.call = self.recording.before(args, kwargs)

    def after(self, args: Args, kwargs: Kwargs, result: object) -> None:
        for hook in self.hooks:
            hook.remove()
        if self.call is not None:
            self.recording.after(self.call, result)


def record_submodules(job: RecordSubmodules, context: Context) -> list[str]:
    settings.apply_shared(job.program.settings)
    program = Program(job.program)
    program.calls = program.calls if job.call is None else program.calls[: job.call + 1]
    instance = program.instantiate()
    parts = own_parts(instance.model) if isinstance(instance.model, torch.nn.Module) else []
    recorders: list[PartRecorder] = []

    def recorded(*args: object, **kwargs: object) -> object:
        if run.calls_done == len(program.calls) - 1:
            recorders.extend(map(PartRecorder, parts))
        return instance.entry(*args, **kwargs)

    run = Run(program, instance, recorded, wanted=())
    if parts:
        run.observe()
    names: list[str] = []
    for recorder in (recorder for recorder in recorders if recorder.recording.calls):
        with contextlib.suppress(Refusal):
            recorder.recording.bundle(f"The {recorder.name} of a larger model.").write(
                context.path(str(len(names)))
            )
            names.append(recorder.name)
    return names
