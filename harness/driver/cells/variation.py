"""Which inputs a cell gets beside its own."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.flags import is_hand_written
from ...core.variants import DEFAULT_SECONDS, Variation
from .cell import Cell


@dataclass(frozen=True)
class VaryOptions:
    vary: bool | None = None  # None: only a hand-written candidate is varied.
    trials: int = 0
    budget: float | None = None
    seed: int = 0
    pin: Sequence[str] = ()
    bound: Sequence[str] = ()

    def problems(self) -> list[str]:
        wrong = [text for text in self.bound if bounds_in(text) is None]
        return [
            f'--bound takes NAME=LOW:HIGH, like x=0:1, and "{text}" is not that.' for text in wrong
        ]

    def for_cell(self, cell: Cell) -> Cell:
        explores = is_hand_written(cell.settings) if self.vary is None else self.vary
        if not explores and not self.trials:
            return cell
        bounds = dict(filter(None, map(bounds_in, self.bound)))
        seconds = self.budget or DEFAULT_SECONDS
        return replace(
            cell,
            variation=Variation(
                explores, self.trials, [], seconds, self.seed, list(self.pin), bounds
            ),
        )


def bounds_in(text: str) -> tuple[str, tuple[float, float]] | None:
    """An end that is left out is open.

    It stands as the largest float, since JSON has no infinity.
    """
    name, _, ends = text.rpartition("=")
    try:
        low, high = ends.split(":")
        lowest = max(float(low.strip() or -math.inf), -sys.float_info.max)
        highest = min(float(high.strip() or math.inf), sys.float_info.max)
    except ValueError:
        return None
    return (name.strip(), (lowest, highest)) if name.strip() and lowest <= highest else None
