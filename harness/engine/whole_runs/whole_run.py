"""Setting a script's process up for its part in the comparison of two whole runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core.call import Args, Kwargs
from ...core.protocol import Context
from ...core.whole_runs import EVENTS_FILE, IN_STEP_FILE, OPERATORS_FILE, PROBLEM_FILE, RunPart
from ..torch_private import run_hooks
from .events import EventLog
from .follower import FollowingRun
from .leader import LeadingRun
from .listing import OperatorListing
from .replaying import RunReplay
from .steps import Steps


def note_training_of_child(part: RunPart, context: Context) -> None:
    """It is for a process that the script has started, which is not followed."""
    steps = Steps(part, context.path(PROBLEM_FILE))
    steps.process = None
    run_hooks.around_backward_passes(steps.run_backward)


class WholeRun:
    def __init__(self, part: RunPart, context: Context, device: str) -> None:
        self.part = part
        self.steps = Steps(part, context.path(PROBLEM_FILE))
        self.log = EventLog(context.path(EVENTS_FILE), part)
        if part.role != "follower":
            self.steps.listeners.append(self.log)
        self.steps.install()

        # Torch 2.9 crashes if nothing but its own stack holds a mode.
        self.modes = self.modes_for(context, device)
        for mode in self.modes:
            mode.__enter__()

    def modes_for(self, context: Context, device: str) -> list[Any]:
        role = self.part.role
        if role == "leader":
            return LeadingRun(self.steps).install()
        if role == "follower":
            return FollowingRun(self.steps, context.path(IN_STEP_FILE)).install()
        if role == "listing":
            return [OperatorListing(self.steps, context.path(OPERATORS_FILE))]
        return [RunReplay(self.steps, device)] if role == "replay" else []

    def compiled_call(
        self, target: object, run: Callable[[], object], args: Args, kwargs: Kwargs
    ) -> object:
        def logged() -> object:
            self.steps.hook(self.log.note_arguments)(args, kwargs)
            return self.log.time_compiled_call(target, run)

        is_free = self.part.role == "free"
        return self.steps.run_compiled(target, logged if is_free else run, args, kwargs)

    def finish(self) -> None:
        self.steps.finish()
