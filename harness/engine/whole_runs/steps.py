"""Finding the steps of an unedited script: its outermost calls, backward passes and updates."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...core.call import Args, Kwargs
from ...core.failures import in_words
from ...core.files import write_atomically
from ...core.whole_runs import EventKind, Phase, RunPart
from .. import torch_private
from ..torch_private import run_hooks

TRAINS_ELSEWHERE = "it trains in another process or thread, whose steps cannot be followed"


class StepListener:
    """Is told of each moment of a step. Its own use of torch is not observed."""

    def before_module(self, module: torch.nn.Module, args: Args) -> None:
        pass

    def after_module(self, module: torch.nn.Module, result: object) -> None:
        pass

    def before_outermost_call(self, target: object, inputs: object) -> None:
        pass

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def after_event(self, kind: EventKind, subject: object) -> None:
        """`subject` is a call's result, the tensors that backward starts from, or the optimizer."""

    def finish(self) -> None:
        pass


class Steps:
    def __init__(self, part: RunPart, problem_file: Path) -> None:
        self.part = part
        self.problem_file = problem_file
        self.listeners: list[StepListener] = []
        self.step = 0
        self.phase: Phase = "data"
        self.modules: list[torch.nn.Module] = []  # Those that are being called, outermost first.
        self.depth = 0  # Of calls of modules and of compiled functions.
        self.optimizers: list[torch.optim.Optimizer] = []  # One may wrap another.
        self.process: int | None = os.getpid()  # The one that is followed.
        self.thread = threading.get_ident()
        self.module_hooks: list[Any] = []

    def install(self) -> None:
        self.hook_modules()
        register_optimizer_step_pre_hook(self.hook(self.before_update))
        register_optimizer_step_post_hook(self.hook(self.after_update))
        run_hooks.around_backward_passes(self.run_backward)

    @property
    def is_followed(self) -> bool:
        """A loader's workers, the script's other threads and the compiler's own runs are not."""
        if os.getpid() != self.process or run_hooks.is_being_traced():
            return False
        return threading.get_ident() == self.thread or torch_private.backward_pass() is not None

    def hook(self, function: Callable[..., None]) -> Callable[..., None]:
        def unobserved(*args: object) -> None:
            if not self.is_followed:
                return
            try:
                with run_hooks.unobserved():
                    function(*args)
            except Exception as error:
                self.give_up(error)

        def hook(*args: object) -> None:
            if not torch.compiler.is_dynamo_compiling():
                run_hooks.untraced(unobserved, *args)

        return hook

    def give_up(self, error: Exception) -> NoReturn:
        """The script must not catch an error of ours, nor be blamed for it."""
        write_atomically(self.problem_file, f"observing it failed with {in_words(error)}")
        os._exit(1)

    def note_training_elsewhere(self) -> None:
        if not self.problem_file.exists():
            write_atomically(self.problem_file, TRAINS_ELSEWHERE)

    def end_step(self) -> None:
        self.step += 1
        if self.part.last_step is not None and self.step > self.part.last_step:
            self.finish()
            os._exit(0)  # Nothing more is wanted of the script.

    def hook_modules(self) -> None:
        self.module_hooks = [
            modules.register_module_forward_pre_hook(self.hook(self.before_module)),
            modules.register_module_forward_hook(self.hook(self.after_module), always_call=True),
        ]

    @contextlib.contextmanager
    def without_module_hooks(self) -> Iterator[None]:
        """Dynamo would trace them, and so compile other graphs than it does for the user."""
        if not self.module_hooks:
            yield
            return
        while self.module_hooks:
            self.module_hooks.pop().remove()
        try:
            yield
        finally:
            self.hook_modules()

    def enter_call(self, target: object, inputs: object) -> None:
        # A checkpointed module is called again within the backward pass.
        if not self.depth and torch_private.backward_pass() is None:
            for listener in self.listeners:
                listener.before_outermost_call(target, inputs)
            self.phase = "forward"
        self.depth += 1

    def leave_call(self, result: object) -> None:
        self.depth -= 1
        if not self.depth and torch_private.backward_pass() is None:
            self.end_event("call", result)
            if not self.part.has_optimizer:
                self.end_step()

    def end_event(self, kind: EventKind, subject: object) -> None:
        for listener in self.listeners:
            listener.after_event(kind, subject)

    def before_module(self, module: torch.nn.Module, args: Args) -> None:
        self.enter_call(module, args)
        for listener in self.listeners:
            listener.before_module(module, args)
        self.modules.append(module)

    def after_module(self, module: torch.nn.Module, args: Args, result: object) -> None:
        if not self.modules or self.modules[-1] is not module:
            return  # An earlier hook has raised.
        for listener in self.listeners:
            listener.after_module(module, result)
        self.modules.pop()
        self.leave_call(result)

    def run_compiled(
        self, target: object, run: Callable[[], object], args: Args, kwargs: Kwargs
    ) -> object:
        """`run` makes a call that the script has compiled, whether or not this run compiles it."""
        if not self.is_followed:
            return run()
        self.hook(self.enter_call)(target, (args, kwargs))
        result = None
        try:
            is_compiled = self.part.role == "free"
            with self.without_module_hooks() if is_compiled else contextlib.nullcontext():
                result = run()
            return result
        finally:
            self.hook(self.leave_call)(result)

    def run_backward(self, real: Callable[..., object], *args: Any, **kwargs: object) -> object:
        def run() -> object:
            if run_hooks.is_being_traced() or torch_private.backward_pass() is not None:
                return real(*args, **kwargs)
            if not self.is_followed:
                self.note_training_elsewhere()
                return real(*args, **kwargs)
            self.phase = "backward"
            result = real(*args, **kwargs)
            self.hook(self.end_event)("backward", args[0])
            self.phase = "forward" if self.depth else "optimizer"
            return result

        return run_hooks.untraced(run)

    def before_update(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self.optimizers.append(optimizer)
        self.phase = "optimizer"
        for listener in self.listeners:
            listener.before_update(optimizer)

    def after_update(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self.phase = "optimizer"
        if len(self.optimizers) == 1:
            self.end_event("update", optimizer)
            # A free run cannot see an update that is compiled, and then counts its calls.
            if self.part.has_optimizer:
                self.end_step()
            self.phase = "data"
        del self.optimizers[-1:]

    def finish(self) -> None:
        for listener in self.listeners:
            self.hook(listener.finish)()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
