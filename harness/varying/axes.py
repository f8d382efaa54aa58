"""Which sizes can change, and which must change together. The reference decides, by raising or not."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.variants import Change, Dimension, Resize
from .arguments import Argument

LARGEST_SUBSET = 3  # Of equal sizes that are tried together, before all of them are.
MOST_SUBSETS = 24
MOST_DIMENSIONS = 48


@dataclass(frozen=True)
class Axis:
    dimensions: tuple[Dimension, ...]
    given: int

    def at(self, size: int) -> Resize:
        return Resize(list(self.dimensions), self.given, size)


def dimensions_of(arguments: list[Argument]) -> dict[Dimension, int]:
    """The last of each tensor first, since kernels work along that one."""
    free = [argument for argument in arguments if not argument.is_pinned]
    places = [(one.number, dimension) for one in free for dimension in range(one.given.dim())]
    places.sort(key=lambda place: arguments[place[0]].given.dim() - place[1])
    sizes = {(number, dimension): arguments[number].given.shape[dimension] for number, dimension in places}
    return dict([item for item in sizes.items() if item[1]][:MOST_DIMENSIONS])


def groups_with(dimension: Dimension, equal: list[Dimension]) -> Iterator[tuple[Dimension, ...]]:
    """Itself alone first."""
    subsets = (subset for count in range(LARGEST_SUBSET) for subset in itertools.combinations(equal, count))
    for others in dict.fromkeys([*itertools.islice(subsets, MOST_SUBSETS), tuple(equal)]):
        yield tuple(sorted([dimension, *others]))


def find_axes(arguments: list[Argument], is_valid: Callable[[Change], bool]) -> list[Axis]:
    sizes = dimensions_of(arguments)
    axes: list[Axis] = []
    for dimension, size in sizes.items():
        if any(dimension in axis.dimensions for axis in axes):
            continue
        taken = {place for axis in axes for place in axis.dimensions}
        equal = [other for other in sizes if other != dimension and sizes[other] == size and other not in taken]
        candidates = (Axis(group, size) for group in groups_with(dimension, equal))
        # Doubling keeps a size divisible by whatever the program splits it into.
        if found := next((axis for axis in candidates if is_valid(Change(sizes=[axis.at(2 * size)]))), None):
            axes.append(found)
    return axes
