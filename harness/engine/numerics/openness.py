"""Which elements of each result the program leaves open, and whether compiled's are among the
outcomes it permits.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...core import policy
from .envelope import numbers, rms, unequal
from .measure import mismatch_of
from .observe import Key, Values
from .replay import Alternative
from .rules.base import Undefined
from .rules.undefined import POISONS


def comparable(left: object, right: object) -> tuple[torch.Tensor, torch.Tensor] | None:
    pair = (numbers(left), numbers(right)) if mismatch_of(left, right) is None else (None, None)
    return None if pair[0] is None or pair[1] is None else (pair[0], pair[1])


class Outcomes:
    """What the alternatives of a bounded choice make of one result, where compiled is plainly not
    eager.
    """

    def __init__(self, base: torch.Tensor, compiled: torch.Tensor, unit: float) -> None:
        finite = base.double().nan_to_num(0.0, 0.0, 0.0)
        slack = (finite.abs() + rms(finite)) * (
            policy.OUTCOME_ROUNDOFFS * unit if base.is_floating_point() else 0
        )
        self.places = (
            (unequal(base, compiled) & ~((base - compiled).abs() <= slack)).nonzero().flatten()
        )
        self.compiled = compiled[self.places].double()
        self.slack = slack[self.places]
        self.seen = [base[self.places].double()]

    def unmatched(self) -> torch.Tensor:
        seen = torch.stack(self.seen)
        # Rounding comes on top.
        slack = self.slack + (seen.amax(0) - seen.amin(0)).nan_to_num(0.0, 0.0) / 50
        return (unequal(seen, self.compiled) & ~((seen - self.compiled).abs() <= slack)).all(0)

    def forbidden(self) -> torch.Tensor:
        ordered = torch.stack(self.seen).sort(0).values
        unmatched = self.unmatched()
        changes = ordered.diff(dim=0) != 0
        few = changes.sum(0) < policy.FEW_OUTCOMES
        # An element that depends on many choices has more outcomes than were tried, but none far
        # from them.
        margin = torch.where(few, 0, ordered[-1] - ordered[0])
        outside = ~(
            (ordered[0] - margin <= self.compiled) & (self.compiled <= ordered[-1] + margin)
        )
        # A rare outcome can escape the alternatives in some elements, but not in a quarter of them.
        between = few & bool(4 * (unmatched & few).sum() > few.sum())
        # The share of outcomes seen only once estimates the chance of a new one (Good and Turing).
        chance = ((changes[1:] & changes[:-1]).sum(0) + 1) / len(ordered)
        known = chance <= 1 / 6
        new = unmatched & known
        between |= known & bool(
            4 * new.sum() > known.sum() and chance[new].prod() < policy.UNLIKELY_OUTCOMES
        )
        return self.places[unmatched & (outside | between)]


class Openness:
    """`run` replays with the same noise as `base`,
    so whatever changes is the alternative's doing.
    """

    def __init__(
        self, run: Callable[[Alternative], Values], base: Values, compiled: Values, unit: float
    ) -> None:
        self.run = run
        self.base = base
        self.compiled = compiled
        self.unit = unit
        self.open: dict[Key, torch.Tensor] = {}
        self.reasons: dict[Key, str] = {}
        self.forms: set[Key] = set()  # Results whose very shape is open.

    def absorb(self, values: Values, reason: str) -> None:
        for key in self.compiled.keys() & self.base.keys() & values.keys():
            pair = comparable(self.base[key], values[key])
            if pair is None and mismatch_of(self.base[key], values[key]):
                self.forms.add(key)
            elif pair and (moved := unequal(*pair)).any():
                self.open[key] = self.open.get(key, False) | moved
                self.reasons.setdefault(key, reason)

    def explore(self, undefined: dict[str, Undefined]) -> None:
        if reason := " or ".join(name for name, what in undefined.items() if not what.bounded):
            for number in range(1, len(POISONS)):
                self.absorb(self.run(Alternative(False, number)), reason)
        if reason := " or ".join(name for name, what in undefined.items() if what.bounded):
            self.explore_bounded(reason)

    def explore_bounded(self, reason: str) -> None:
        anything = dict(self.open)
        pairs = {key: comparable(self.base.get(key), value) for key, value in self.compiled.items()}
        outcomes = {key: Outcomes(*pair, self.unit) for key, pair in pairs.items() if pair}
        for number in range(1, policy.MOST_ALTERNATIVES + 1):
            self.absorb(values := self.run(Alternative(True, number)), reason)
            for key, found in outcomes.items():
                if pair := comparable(self.base[key], values.get(key)):
                    found.seen.append(pair[1][found.places].double())
            if number >= policy.FEWEST_ALTERNATIVES and not any(
                found.unmatched().any() for found in outcomes.values()
            ):
                return
        for key in outcomes.keys() & self.open.keys():
            self.open[key] = self.open[key].index_fill(
                0, outcomes[key].forbidden(), False
            ) | anything.get(key, False)
