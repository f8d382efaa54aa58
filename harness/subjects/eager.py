"""The eager side of a cell: plain runs, the float64 run and replays, each from the same initial state."""

from __future__ import annotations

import gc
from collections.abc import Collection
from typing import Any

import torch

from ..numerics.facts import ProgramFacts
from ..numerics.observe import Key, Observation, unsteady_keys
from ..numerics.reference import Widen
from ..numerics.replay import Replay, rounded_bias_correction
from ..numerics.rules.exact import ReinterpretsBits
from .program import Instance, Program, convert_instance
from .run import Run


class EagerSide:
    """Builds the model again for every run, unless runs are seen to leave it untouched."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.reusable = False
        self.held: Instance | None = None

    def instance(self) -> Instance:
        if self.held is None or not self.reusable:
            self.release()
            self.held = self.program.instantiate()
        return self.held

    def release(self) -> None:
        if self.held is not None:
            self.held = None
            gc.collect()

    def twice(self) -> tuple[Observation, Observation]:
        first = self.plain()
        self.reusable = not first.stateful and not any("state" in call for call in self.program.calls)
        second = self.plain()
        if self.reusable and unsteady_keys(first, second):  # Perhaps state that we cannot see.
            self.reusable = False
            second = self.plain()
        return first, second

    def plain(self, wanted: Collection[Key] | None = None) -> Observation:
        return Run(self.program, self.instance(), wanted=wanted).observe()

    def initial(self, wanted: Collection[Key]) -> dict[Key, Any]:
        """What these inputs and parts of the state hold if the calls do nothing."""
        return Run(self.program, self.instance(), lambda *args, **kwargs: None, wanted=wanted).observe().values

    def uses_numpy(self) -> bool:
        return self.program.uses_numpy()

    def autocasts(self) -> list[torch.dtype]:
        return list(filter(None, map(self.program.autocast, self.program.calls)))

    def replay(self, wanted: Collection[Key], mode: Replay) -> Observation:
        step_of = mode.facts.steps.get if mode.facts else None
        with rounded_bias_correction(mode.noise):
            return Run(self.program, self.instance(), mode=mode, wanted=wanted, step_of=step_of).observe()

    def reference(self, wanted: Collection[Key], facts: ProgramFacts | None) -> Observation:
        try:
            return self.widened(wanted, Widen(facts))
        except ReinterpretsBits:
            raise
        except Exception:
            return self.widened(wanted, None)  # Higher-order operators do not run under a mode.

    def widened(self, wanted: Collection[Key], mode: Any) -> Observation:
        instance = self.instance()
        default = torch.get_default_dtype()
        convert_instance(instance, torch.float64)
        torch.set_default_dtype(torch.float64)
        try:
            return Run(self.program, instance, mode=mode, wanted=wanted, widened=True).observe()
        finally:
            torch.set_default_dtype(default)
            del instance
            self.release()
