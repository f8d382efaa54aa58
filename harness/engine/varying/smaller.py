"""A smaller input on which to make the variants of one that takes a kernel long."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.variants import IN_CONSTRUCTOR, Resize
from .arguments import Argument
from .axes import Axis

SMALL_ELEMENTS = 1 << 15
CAPS = (1024, 512, 256, 128, 64, 32, 16)


def elements_with(arguments: list[Argument], sizes: list[Resize]) -> int:
    shapes = [list(argument.given.shape) for argument in arguments]
    for resize in sizes:
        for number, dimension in resize.dimensions:
            if number != IN_CONSTRUCTOR:
                shapes[number][dimension] = resize.size
    return sum(map(math.prod, shapes))


def halved_to(size: int, cap: int) -> int:
    """Halving keeps a size divisible by what the program splits it into."""
    while size > cap:
        size //= 2
    return size


def cut(arguments: list[Argument], axes: list[Axis]) -> list[Resize]:
    for cap in CAPS:
        sizes = [axis.at(halved_to(axis.given, cap)) for axis in axes if axis.given > cap]
        if elements_with(arguments, sizes) <= SMALL_ELEMENTS:
            break
    return sizes


def smaller_inputs(arguments: list[Argument], axes: list[Axis]) -> Iterator[list[Resize]]:
    """Yields smaller inputs: in all axes, or else only in the outermost, since a kernel may be
    written for one width.
    """
    yield from filter(None, [cut(arguments, axes), cut(arguments, axes[-1:])])
