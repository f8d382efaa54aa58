"""Results whose shape or Python value differs from eager's, as it may where a float decides it."""

from __future__ import annotations

from typing import Any

import torch

from .measure import mismatch_of
from .observe import Key
from .pairing import Findings, Pairing


class ChangingForms:
    """Excuses a mismatch once replays show that rounding can make it."""

    def __init__(self, pairing: Pairing, findings: Findings) -> None:
        self.pairing = pairing
        self.findings = findings
        self.doubtful: set[Key] = set()
        self.shapes: dict[Key, list[torch.Size]] = {}  # Eager's, and those that replays gave.

    def doubt_mismatches(self) -> None:
        self.doubtful = {
            key for key, mismatch in self.findings.mismatches.items() if mismatch.kind != "dtype"
        }

    def add(self, key: Key, replayed: object) -> None:
        has_compileds_form = mismatch_of(self.pairing.actual[key], replayed) is None
        if has_compileds_form or self.shapes_reach_compiled(key, replayed):
            kind = self.findings.mismatches.pop(key).kind
            self.findings.excused[key] = (
                f"its {kind} depends on rounding, so its values were not compared"
            )
            self.findings.uncompared.add(key)
            self.doubtful.remove(key)

    def shapes_reach_compiled(self, key: Key, replayed: Any) -> bool:
        eager = self.pairing.expected[key]
        compiled = self.pairing.actual[key]
        sides = (compiled, eager, replayed)
        if not all(
            isinstance(side, torch.Tensor) and side.dim() == compiled.dim() for side in sides
        ):
            return False
        shapes = self.shapes.setdefault(key, [eager.shape])
        shapes.append(replayed.shape)
        return all(is_in_reach(size, sizes) for size, sizes in zip(compiled.shape, zip(*shapes)))


def is_in_reach(size: int, sizes: tuple[int, ...]) -> bool:
    slack = (max(sizes) - min(sizes)) // 2
    return min(sizes) - slack <= size <= max(sizes) + slack
