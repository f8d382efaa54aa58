"""Finding a small part of a list that keeps a property. Pure: the caller tries the candidates.

Overlapping halves go first, since they find a cause that lies in one place in a logarithmic number
of ever cheaper tries. Ever smaller runs of items are then removed. It ends because each success
shortens the list, and the result is minimal in that no single item can be removed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

FirstThatHolds = Callable[[list[list[T]]], list[T] | None]


def halves(items: list[T]) -> list[list[T]]:
    size = (len(items) + 1) // 2
    starts = dict.fromkeys((0, len(items) - size, (len(items) - size) // 2))
    return [items[start : start + size] for start in starts]


def most_that_work(changes: Sequence[T], works: Callable[[list[T]], bool]) -> list[T]:
    """Returns as many changes as can be made together. It is taken to work without any."""

    def made(left_out: list[int]) -> list[T]:
        return [change for number, change in enumerate(changes) if number not in left_out]

    @functools.cache
    def works_without(*left_out: int) -> bool:
        return works(made(list(left_out)))

    def first(candidates: list[list[int]]) -> list[int] | None:
        return next((left_out for left_out in candidates if works_without(*left_out)), None)

    return made(shrink(range(len(changes)), first, least=0))


def shrink(whole: Sequence[T], first: FirstThatHolds[T], least: int = 1) -> list[T]:
    """`whole` is taken to have the property. `least` is 0 where the empty list may have it too."""
    items = list(whole)
    if not least and items and first([[]]) is not None:
        return []
    while len(items) > 1 and (found := first(halves(items))) is not None:
        items = found
    size = max(len(items) // 4, 1)
    while len(items) > 1:
        before = len(items)
        start = 0
        while start < len(items) > size:
            starts = range(start, len(items), size)
            candidates = [items[:at] + items[at + size :] for at in starts]
            if (found := first(candidates)) is None:
                break
            items = found
            start = starts[candidates.index(found)]
        if size == 1 and len(items) == before:
            break
        size = max(size // 2, 1)
    return items
