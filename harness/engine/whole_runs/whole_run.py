"""Setting a script's process up for its part in the comparison of two whole runs."""

from __future__ import annotations

from collections.abc import Callable

from ...core.call import Args, Kwargs
from ...core.protocol import Context
from ...core.whole_runs import EVENTS_FILE, IN_STEP_FILE, OPERATORS_FILE, PROBLEM_FILE, RunPart
from ..numerics.noise import Noise
from ..numerics.precision import working_precision
from ..numerics.replay import Replay
from .checkpoints import Checkpoints
from .events import EventLog
from .follower import Follower
from .leader import Leader
from .listing import OperatorListing
from .steps import Steps


class WholeRun:
    def __init__(self, part: RunPart, context: Context, device: str) -> None:
        self.part = part
        self.steps = Steps(part, context.path(PROBLEM_FILE))
        self.log = EventLog(context.path(EVENTS_FILE), part)
        if part.role != "follower":
            self.steps.listeners.append(self.log)
        self.steps.install()

        if part.role == "leader":
            self.keep_in_step(Leader(self.steps))
        elif part.role == "follower":
            self.keep_in_step(Follower(self.steps, context.path(IN_STEP_FILE)))
        elif part.role == "replay":
            Replay(Noise(part.seed, 1), working_precision(device)).__enter__()
        elif part.role == "listing":
            OperatorListing(self.steps, context.path(OPERATORS_FILE)).__enter__()

    def keep_in_step(self, checkpoints: Checkpoints) -> None:
        self.steps.listeners.append(checkpoints)
        checkpoints.install()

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
