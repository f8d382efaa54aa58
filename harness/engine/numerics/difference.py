"""One result whose numbers differ, and the envelope that follows it through the replays: full, or
screened.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .envelope import Envelope, numbers, real_dtype
from .measure import mismatch_of
from .screening import Screen, can_be_screened


@dataclass
class Difference:
    eager: Any
    compiled: Any
    reference: torch.Tensor | None
    # Eager's other outcome, if it has one. Replays compute wider, and so lack eager's own spread.
    again: Any
    open: torch.Tensor | None
    margin: float
    overflow_unit: float
    screen: Screen | None = None
    full: Envelope | None = None

    def start(self) -> None:
        if can_be_screened(self.eager) and self.open is None and not self.overflow_unit:
            self.screen = Screen(self.eager, self.compiled, self.reference, self.margin)
            self.add(self.again, 1)
        else:
            self.follow_every_element()

    def follow_every_element(self) -> Envelope:
        """Forgets the replays so far."""
        eager = numbers(self.eager)
        compiled = numbers(self.compiled)
        undefined = self.open
        assert eager is not None and compiled is not None
        if undefined is None or undefined.shape != eager.shape:
            undefined = torch.zeros_like(eager, dtype=torch.bool)
        sides = eager, compiled, numbers(self.reference), real_dtype(self.eager)
        self.screen = None
        self.full = Envelope(*sides, undefined, self.margin, self.overflow_unit)
        self.add(self.again, 1)
        return self.full

    def add(self, replay: Any, gain: float) -> None:
        if mismatch_of(self.eager, replay):
            return
        if self.screen:
            self.screen.add(replay, gain)
        elif self.full and (values := numbers(replay)) is not None:
            self.full.add(values, gain)

    def envelope(self) -> Envelope:
        return (self.screen and self.screen.envelope()) or self.full or self.follow_every_element()
