"""Finding as many changes as can be made together while something still holds."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import NoAnswer
from ..shrinking import most_that_work

T = TypeVar("T")
SECONDS = 300  # Of one search.


def most_that_work_in_time(changes: Sequence[T], works: Callable[[list[T]], bool]) -> list[T]:
    """Raises NoAnswer once the time is up, so that nothing stays in merely for lack of time."""
    deadline = time.monotonic() + SECONDS

    def works_in_time(made: list[T]) -> bool:
        if time.monotonic() > deadline:
            raise NoAnswer(f"in {SECONDS} s it could not be found out what the failure needs")
        return works(made)

    return most_that_work(changes, works_in_time)


def most_that_keep_failure(
    changes: Sequence[T],
    runs_alike: Callable[[list[T]], bool],
    still_fails: Callable[[list[T]], bool],
) -> list[T]:
    """A run without the compiler is far cheaper,
    and most changes that cannot be made stop it too.
    """
    if not changes or still_fails(list(changes)):
        return list(changes)
    if not still_fails([]):
        raise NoAnswer(
            "the failure did not show again, so it is not known which of its strings it needs"
        )
    return most_that_work_in_time(most_that_work_in_time(changes, runs_alike), still_fails)
