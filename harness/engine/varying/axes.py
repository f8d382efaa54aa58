"""Which sizes can change, and which must change together.

The reference decides, by raising or not.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...core.variants import IN_CONSTRUCTOR, Change, Dimension, Resize
from .arguments import Argument
from .sides import Sides

LARGEST_SUBSET = 3  # Of equal sizes that are tried together, before all of them are.
MOST_SUBSETS = 24
MOST_DIMENSIONS = 48
# A smaller number in the constructor, which no input has, is more likely a setting than a size.
SMALLEST_OWN_SIZE = 8


@dataclass(frozen=True)
class Axis:
    dimensions: tuple[Dimension, ...]
    given: int

    @property
    def is_of_constructor(self) -> bool:
        return self.at(self.given).is_of_constructor

    def at(self, size: int) -> Resize:
        return Resize(list(self.dimensions), self.given, size)


def dimensions_of(arguments: list[Argument]) -> dict[Dimension, int]:
    """The last of each tensor first, since kernels work along that one."""
    free = [argument for argument in arguments if not argument.is_pinned]
    places = [(one.number, dimension) for one in free for dimension in range(one.given.dim())]
    places.sort(key=lambda place: arguments[place[0]].given.dim() - place[1])
    sizes = {
        (number, dimension): arguments[number].given.shape[dimension]
        for number, dimension in places
    }
    return dict([item for item in sizes.items() if item[1]][:MOST_DIMENSIONS])


def groups_with(dimension: Dimension, equal: list[Dimension]) -> Iterator[tuple[Dimension, ...]]:
    """Itself alone first."""
    subsets = (
        subset for count in range(LARGEST_SUBSET) for subset in itertools.combinations(equal, count)
    )
    for others in dict.fromkeys([*itertools.islice(subsets, MOST_SUBSETS), tuple(equal)]):
        yield tuple(sorted([dimension, *others]))


def is_aligned(arguments: list[Argument], *dimensions: Dimension) -> bool:
    """Dimensions are aligned as broadcasting aligns them, from the end."""
    return len({arguments[number].given.dim() - dimension for number, dimension in dimensions}) == 1


def with_constructor(
    groups: list[tuple[Dimension, ...]], equal: list[Dimension]
) -> list[tuple[Dimension, ...]]:
    """Returns the axes with the constructor's equal numbers first, since a candidate may read one
    that the reference ignores.
    """
    choices = dict.fromkeys([tuple(equal), *((one,) for one in equal), ()])
    return [(*group, *numbers) for numbers in choices for group in groups]


def find_axes(
    arguments: list[Argument], sides: Sides, is_valid: Callable[[Change], bool], is_large: bool
) -> list[Axis]:
    sizes = dimensions_of(arguments)
    of_weights = {
        size for weight in getattr(sides.reference, "parameters", list)() for size in weight.shape
    }
    numbers = {(IN_CONSTRUCTOR, position): size for position, size in sides.constructor.items()}
    own = {
        place: size
        for place, size in numbers.items()
        if size >= SMALLEST_OWN_SIZE and size in of_weights
    }
    axes: list[Axis] = []
    for dimension, size in {**sizes, **own}.items():
        taken = {place for axis in axes for place in axis.dimensions}
        if dimension in taken:
            continue
        free = [other for other in sizes if other != dimension and other not in taken]
        others = [] if dimension in own else free
        groups = list(groups_with(dimension, [other for other in others if sizes[other] == size]))
        if sides.declared.unbroadcast and dimension in sizes:
            aligned = [
                other
                for other in others
                if sizes[other] == size and is_aligned(arguments, dimension, other)
            ]
            groups.insert(0, tuple(sorted([dimension, *aligned])))
        equal = [
            place
            for place in numbers
            if numbers[place] == size > 2 and place not in {dimension, *taken}
        ]
        candidates = (Axis(group, size) for group in with_constructor(groups, equal))
        # Doubling and halving keep a size divisible by whatever the program splits it into.
        other_size = size // 2 if is_large and size >= 2 * SMALLEST_OWN_SIZE else 2 * size
        if found := next(
            (axis for axis in candidates if is_valid(Change(sizes=[axis.at(other_size)]))), None
        ):
            axes.append(found)
    return axes
