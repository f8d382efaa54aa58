"""Whether a difference comes only of making the same random draws in another order, which a
compiler may do.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ...core import policy
from ...core.call import Args, Kwargs
from ...core.evidence import Output
from ...core.failures import trouble
from .. import torch_private
from ..numerics.envelope import finite_gap, rms
from ..numerics.observe import Key, Observation, Values
from ..numerics.openness import comparable
from ..sides.case import Case
from ..sides.generators import RandomState


class Draws(torch_private.DispatchMode):
    """Keeps the draws of the last call that makes any.

    A draw whose number is in `imposed` starts from that state.
    """

    def __init__(self, imposed: dict[int, RandomState]) -> None:
        super().__init__()
        self.imposed = imposed
        self.count = 0
        self.is_new_call = True
        self.start = RandomState.of_torch()
        self.kept: dict[int, tuple[Any, Args, Kwargs]] = {}

    def __enter__(self) -> Any:
        self.is_new_call = True
        return super().__enter__()

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        self.count += 1
        if self.count in self.imposed:
            self.imposed[self.count].restore()
        before = RandomState.of_torch()
        operands = torch_private.tree_map(
            lambda value: value.clone() if torch.is_tensor(value) else value, args
        )
        result = func(*args, **kwargs)
        if before.has_torch_drawn_since():  # Attention without dropout has the tag too.
            if self.is_new_call:
                self.is_new_call = False
                self.start = before
                self.kept = {}
            self.kept[self.count] = func, operands, kwargs
        return result

    def states_in(self, order: Sequence[int]) -> dict[int, RandomState]:
        """Where each draw finds the generators if they are made in this order."""
        states = {}
        self.start.restore()
        for number in order:
            states[number] = RandomState.of_torch()
            func, args, kwargs = self.kept[number]
            with torch.inference_mode():
                func(*args, **kwargs)
        return states


def other_orders(draws: list[int]) -> Sequence[Sequence[int]]:
    if len(draws) <= policy.FEW_DRAWS:
        return list(itertools.permutations(draws))[1:]
    places = range(0, len(draws) - 1, 1 + len(draws) // policy.MOST_SWAPS)
    swaps = [
        [*draws[:place], draws[place + 1], draws[place], *draws[place + 2 :]] for place in places
    ]
    return [*swaps, draws[::-1]]


def distance(left: object, right: object) -> float:
    pair = comparable(left, right)
    return rms(finite_gap(*pair)) if pair else float("inf")


def share_of(eager: object, reordered: object, compiled: object) -> float:
    """How far compiled has moved in the direction in which another order moves eager."""
    pairs = comparable(eager, reordered), comparable(eager, compiled)
    if pairs[0] is None or pairs[1] is None:
        return 0.0
    effect, fault = (
        (new.double() - old.double()).nan_to_num(0.0, 0.0, 0.0) for old, new in (pairs[0], pairs[1])
    )
    return abs(float(effect @ fault)) / (float(effect @ effect) or 1.0)


def results_in_other_orders(case: Case, keys: list[Key]) -> tuple[list[Values], bool]:
    """Also returns whether those are all the orders that there are."""
    draws = Draws({})
    case.observe(keys, draws)
    orders = other_orders(list(draws.kept))
    return [case.observe(keys, Draws(draws.states_in(order))).values for order in orders], len(
        draws.kept
    ) <= policy.FEW_DRAWS


def explains(eager: object, reordered: object, compiled: object) -> bool:
    size = distance(eager, compiled)
    return size > 0 and distance(reordered, compiled) <= policy.LEFT_BY_AN_ORDER * size


def resembles_an_order(eager: object, reordered: list[object], compiled: object) -> bool:
    """Whether compiled is about as far from eager as other orders are, and has moved along with one
    of them.
    """
    if not isinstance(eager, torch.Tensor) or eager.numel() < policy.MANY_RANDOM_ELEMENTS:
        return False
    is_in_reach = distance(eager, compiled) <= 2 * max(
        distance(eager, other) for other in reordered
    )
    return is_in_reach and any(
        share_of(eager, other, compiled) >= policy.MOVED_ALONG for other in reordered
    )


def follow_from_another_order(faults: list[Output], case: Case, compiled: Observation) -> bool:
    """True if an order gives compiled's results.

    Of many draws, also if the fault resembles an order's effect.
    """
    call = min(fault.call for fault in faults)
    earliest = [fault for fault in faults if fault.call == call]
    keys = [(call, fault.path) for fault in earliest if fault.role == "output"]
    if not keys or any(fault.kind != "values" for fault in earliest):
        return False
    try:
        outcomes, tried_all = results_in_other_orders(case, keys)
    except Exception as error:  # The program refuses other draws, or does not run under a mode.
        trouble(error)
        case.release()
        return False
    expected = case.first.values
    actual = compiled.values
    for outcome in outcomes:
        if all(explains(expected[key], outcome.get(key), actual[key]) for key in keys):
            return True
    if tried_all:
        return False
    return all(
        resembles_an_order(expected[key], [one.get(key) for one in outcomes], actual[key])
        for key in keys
    )
