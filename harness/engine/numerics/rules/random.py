"""Operators that draw random numbers.

Both sides get the same generator state, so only arithmetic on a draw errs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..tensors import tensors_in
from .base import Kind, OpRule


@dataclass(frozen=True)
class RandomDraw(OpRule):
    scales: bool = False  # It also multiplies its first result by something, and rounds that.
    kind = Kind.RANDOM

    def redraw(self, bound: dict[str, object], result: object, drawn: object) -> object:
        """A seed gives other numbers in float64, so that run takes those which the narrow program
        drew.
        """
        for target, values in zip(tensors_in(result), tensors_in(drawn)):
            target.copy_(values)
        return result


class Dropout(RandomDraw):
    def redraw(self, bound: dict[str, Any], result: object, drawn: Any) -> object:
        if bound["train"] is False or bound["p"] >= 1:
            return super().redraw(bound, result, drawn)
        return bound["input"] * drawn[1] / (1 - bound["p"]), drawn[1]


class RandomSlope(RandomDraw):
    def redraw(self, bound: dict[str, object], result: object, drawn: object) -> object:
        return result  # It holds the input's values as well as the draw.


RULES = [
    RandomDraw("normal uniform", scales=True),
    Dropout("native_dropout", scales=True),
    RandomSlope("rrelu_with_noise", scales=True),
    OpRule("*rnn*"),  # Tagged as random for their dropout, but mostly arithmetic.
]
