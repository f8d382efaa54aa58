"""Which results depend on the time.

Compiling takes long, so they differ without anything being wrong.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Optional
from unittest import mock

import torch

from ...core import policy
from ...core.files import is_users
from .envelope import unequal
from .observe import Key, Observation, Values, equal
from .openness import comparable

CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")

# By result, the elements that depend on the time. None is all.
TimedResults = dict[Key, Optional[torch.Tensor]]


class InForce(threading.local):
    clocks: Mapping[int, Callable[[], float]] = {}  # By the id of the real one.


in_force = InForce()


def as_it_runs_now(value: object) -> object:
    """It is meant for a value that was put aside earlier, and may be a clock."""
    return in_force.clocks.get(id(value), value)


class FastClock:
    """Runs fast for one thread, and only until it is stopped."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.readings = 0

    def read(self, real: Callable[[], float], ticks_a_second: int) -> float:
        if threading.get_ident() != self.thread:
            return real()
        self.readings += 1
        return 2 * real() + self.readings * policy.CLOCK_LEAP * ticks_a_second

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """It applies also where the user's modules have imported a clock by name."""
        ticks = {getattr(time, name): 1 for name in CLOCKS} | {
            getattr(time, f"{name}_ns"): 10**9 for name in CLOCKS
        }
        fast = {id(real): functools.partial(self.read, real, rate) for real, rate in ticks.items()}
        modules = [
            module
            for module in list(sys.modules.values())
            if is_users(getattr(module, "__dict__", {}))
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "thread", None)
            stack.enter_context(mock.patch.object(in_force, "clocks", fast))
            for module in (time, *modules):
                for name, value in list(vars(module).items()):
                    if id(value) in fast:
                        stack.enter_context(mock.patch.object(module, name, fast[id(value)]))
            yield


def moved_elements(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    gap = (after.double() - before.double()).abs()
    size = before.double().abs().maximum(before.double().abs().median())
    return unequal(before, after) & ~(gap <= policy.MOVED_BY_CLOCK * size)


def depend_on_time(
    run: Callable[[Collection[Key]], Observation], earlier: Values, keys: list[Key]
) -> TimedResults:
    clock = FastClock()
    with clock.running():
        values = run(keys).values
    found: TimedResults = {}
    for key in keys:
        if key not in values or equal(earlier[key], values[key]):
            continue
        pair = comparable(earlier[key], values[key])
        # Text, such as a date. Time has passed since the earlier run, whatever clock it reads.
        if pair is None:
            found[key] = None
        elif clock.readings and (moved := moved_elements(*pair)).any():
            found[key] = moved if isinstance(earlier[key], torch.Tensor) else None
    return found
