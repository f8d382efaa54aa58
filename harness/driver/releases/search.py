"""Finding where a state changes along a list of releases. Pure: the caller does the probing.

A state is any value, or None for a release that cannot be tested. Nothing assumes that a bug flips
only once. The search ends because every round probes a release that was not probed before.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)
CLEAN = "clean"

State = str | None
Probe = Callable[[Sequence[R]], Sequence[State]]


@dataclass(frozen=True)
class Boundary(Generic[R]):
    before: R
    after: R
    change: str
    untested: list[R]  # The change may lie at any of these as well.


def change_between(was_clean: bool, is_clean: bool) -> str:
    """Names the change for two states that differ.

    One failure turning into another is never the same bug.
    """
    if was_clean:
        return "regressed"
    return "fixed" if is_clean else "changed"


def boundaries(order: Sequence[R], states: Mapping[R, State]) -> list[Boundary[R]]:
    tested = [index for index, release in enumerate(order) if states.get(release) is not None]
    found = []
    for left, right in itertools.pairwise(tested):
        before = states[order[left]]
        after = states[order[right]]
        if before != after:
            change = change_between(before == CLEAN, after == CLEAN)
            found.append(Boundary(order[left], order[right], change, list(order[left + 1 : right])))
    return found


def middle(candidates: Sequence[R], cheap: Callable[[R], bool]) -> R:
    """The middle one, or a cheap one in the middle half, which still shrinks the range by a
    quarter.
    """
    centre = (len(candidates) - 1) / 2
    nearest = sorted(range(len(candidates)), key=lambda index: abs(index - centre))
    return candidates[
        next(
            (i for i in nearest if abs(i - centre) <= len(candidates) / 4 and cheap(candidates[i])),
            nearest[0],
        )
    ]


def search(
    order: Sequence[R],
    anchors: Sequence[R],
    probe: Probe[R],
    cheap: Callable[[R], bool] = lambda release: False,
) -> dict[R, State]:
    """Probe the anchors, move untestable ends inwards, then halve each range whose ends differ."""
    states: dict[R, State] = {}
    pending = list(dict.fromkeys(anchors))
    while pending:
        states.update(zip(pending, probe(pending), strict=True))
        pending = []
        for side in (order, order[::-1]):
            outermost = next(
                (
                    release
                    for release in side
                    if release not in states or states[release] is not None
                ),
                None,
            )
            pending += (
                [outermost]
                if outermost is not None and outermost not in states and outermost not in pending
                else []
            )
        for boundary in boundaries(order, states):
            if fresh := [release for release in boundary.untested if release not in states]:
                pending.append(middle(fresh, cheap))
    return states
