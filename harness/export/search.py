"""Finding as many changes as can be made together while something still holds."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import NoAnswer

T = TypeVar("T")
SECONDS = 300  # Of one search.


def most_that_work(changes: Sequence[T], works: Callable[[list[T]], bool]) -> list[T]:
    """All at once, and then by halves: about 2 k log n tries where k of n cannot be made.

    A change is given up only once it has been tried by itself, so that nothing stays in merely for lack of time.
    Raises NoAnswer once the time is up.
    """
    made: list[T] = []
    waiting = [list(changes)] if changes else []
    deadline = time.monotonic() + SECONDS
    while waiting:
        group = waiting.pop()
        if works([*made, *group]):
            made += group
        elif len(group) > 1:
            waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
        if waiting and time.monotonic() > deadline:
            raise NoAnswer(f"in {SECONDS} s it could not be found out what the failure needs")
    return made


def most_that_keep_failure(
    changes: Sequence[T], runs_alike: Callable[[list[T]], bool], still_fails: Callable[[list[T]], bool]
) -> list[T]:
    """A run without the compiler is far cheaper, and most changes that cannot be made stop it too."""
    if not changes or still_fails(list(changes)):
        return list(changes)
    if not still_fails([]):
        raise NoAnswer("the failure did not show again, so it is not known which of its strings it needs")
    return most_that_work(most_that_work(changes, runs_alike), still_fails)
