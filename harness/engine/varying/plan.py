"""The variants of one input, cheapest first: those that need no new compile, and then the other
kinds in turn.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...core.policy import NARROW_ROUNDOFF
from ...core.variants import IN_CONSTRUCTOR, Change, Resize
from ..numerics.tensors import FLOATS, dtype_name
from ..numerics.work import Work
from .attempts import Attempts, VariantOutcome
from .axes import Axis, find_axes
from .layouts import LAYOUTS, SHARED
from .smaller import elements_with, smaller_inputs
from .values import INTEGERS

Values = tuple[str, "float | None"]  # A pattern and its scale.
TELLING_VALUES: list[Values] = [
    ("signed", None),
    ("negative", None),
    ("ties", None),
    ("signed", 100),
    ("signed", 1e-4),
]
VALUES: list[Values] = [
    *TELLING_VALUES,
    *(
        (name, None)
        for name in ("zeros", "signed zeros", "nan", "positive", "halves", "equal", "spread")
    ),
    *(
        (name, None)
        for name in ("ascending", "descending", "-inf", "inf", "whole range", "near extremes")
    ),
    ("shifted", 1e3),
    ("negative", 100),
    ("positive", 100),
    ("signed", 10),
    ("signed", 1e4),
    ("negative", 1e6),
    ("positive", 1e-2),
    ("positive", 1e-8),
]
# With another size, these show what a masked load puts in the places beyond the end, and a sum's
# drift.
VALUES_FOR_SIZES: list[Values] = [
    ("negative", None),
    ("negative", 1e6),
    ("positive", None),
    ("ascending", None),
    ("whole range", None),
]
# Up to the limits of a dtype. A square overflows from 2e19 on in float32, and from 2e154 on in
# float64.
EXTREME_SCALES = (1e12, 1e18, 1e24, 1e37, 1e-16, 1e-30, 1e100, 1e200, 1e307, 1e-200)
MOST_SINGLE_ARGUMENTS = 4
PRIMES = (67, 131, 263, 523, 1031, 2053)  # Each is a little more than a block that kernels use.
LONG_SIZES = (1031, 4099, 16411)
UNEQUAL_SIZES = (37, 19, 11, 7, 5, 3)
SMALL_SIZE = 3  # To which other dimensions are cut, to make room for a long one.
# Times the given size, or else the number of elements below, is the most that a variant may have.
GROWTH = 4
INPUT_ELEMENTS = 1 << 17
RESULT_ELEMENTS = 1 << 19
SLOW_SECONDS = 4.0  # That a hand-written candidate may be expected to take on a longer input.
LONGEST_IN_CONSTRUCTOR = 2053  # Weights may grow with its square.
FLOAT_TYPES = ("bfloat16", "float64", "float16", "float32")
INTEGER_TYPES = ("int64", "uint8", "int8", "int32", "int16")


def in_turn(*sequences: Iterable[Change]) -> Iterator[Change]:
    rounds = itertools.zip_longest(*sequences)
    return (change for changes in rounds for change in changes if change is not None)


def sizes_for(given: int) -> list[int]:
    """The most telling first."""
    ragged = next((prime for prime in PRIMES if prime > 2 * given), 2 * given + 1)
    return [
        ragged,
        1,
        given - 1,
        max(2 * given, 64),
        given + 1,
        2,
        17,
        0,
        given // 2,
        33,
        8,
        *LONG_SIZES,
    ]


class VariantPlan:
    def __init__(self, attempts: Attempts, has_time: Callable[[], bool]) -> None:
        self.attempts = attempts
        self.sides = attempts.sides
        self.has_time = has_time
        self.free = [argument for argument in attempts.arguments if not argument.is_pinned]
        self.longest: dict[Axis, Change] = {}  # That was tried.
        self.too_long: dict[Axis, int] = {}
        self.base: list[Resize] = []
        self.is_large = self.sides.is_hand_written and self.elements([]) > INPUT_ELEMENTS

    def change(self, **parts: Any) -> Change:
        return Change(base=self.base, **parts)

    def has_outcome(self, change: Change, outcome: VariantOutcome) -> bool:
        tried = self.attempts.tried.get(repr(change))
        return tried is not None and tried.outcome == outcome

    def changes(self, is_brief: bool) -> Iterator[Change]:
        """Being brief, it takes few of each kind, to outline a failure that is known already."""
        if self.is_large:
            yield from self.of_smaller_inputs(is_brief)
        again = self.change(values="fresh", second_call=True)
        # What it remembers would otherwise be blamed on other values.
        if self.sides.is_hand_written:
            yield again
        yield from self.of_values(TELLING_VALUES) if is_brief else self.all_values()
        yield Change(
            parameters=True, base=[resize for resize in self.base if not resize.is_of_constructor]
        )
        for form in self.forms():
            yield form
            if not is_brief and self.deserves_more_values(form):
                values = VALUES_FOR_SIZES if form.sizes else TELLING_VALUES[:3]
                new = (
                    alone
                    for alone in self.of_values(values)
                    if not self.has_outcome(alone, "failed")
                )
                yield from (replace(form, values=alone.values, scale=alone.scale) for alone in new)
        yield again

    def of_smaller_inputs(self, is_brief: bool) -> Iterator[Change]:
        """The other variants are made from the first that behaves as the given input does."""
        for sizes in smaller_inputs(self.attempts.arguments, self.given_axes):
            yield Change(sizes=sizes)
            is_like_given = self.has_outcome(
                Change(sizes=sizes), "failed" if is_brief else "passed"
            )
            if is_like_given:
                self.base = sizes
                return

    def of_values(self, values: list[Values], argument: int | None = None) -> Iterator[Change]:
        return (self.change(values=name, scale=scale, argument=argument) for name, scale in values)

    def all_values(self) -> Iterator[Change]:
        yield self.change(values="fresh")
        yield from self.of_values(VALUES)
        if self.sides.may_die:  # On x86, dividing the lowest integer by -1 kills the process.
            yield self.change(values="extremes")
        if self.sides.is_hand_written:
            yield from self.of_values(
                [(name, scale) for scale in self.extremes() for name in ("signed", "positive")]
            )
        for argument in self.free[:MOST_SINGLE_ARGUMENTS] if len(self.free) > 1 else []:
            yield from self.of_values(
                [*TELLING_VALUES, ("zeros", None), ("-inf", None)], argument.number
            )

    def extremes(self) -> list[float]:
        limits = [torch.finfo(one.given.dtype) for one in self.free if one.given.dtype in FLOATS]
        if not limits:
            return []
        return [
            scale
            for scale in EXTREME_SCALES
            if all(one.tiny < scale < one.max / 10 for one in limits)
        ]

    def deserves_more_values(self, form: Change) -> bool:
        if not self.has_outcome(form, "passed") or form.is_empty:
            return False
        return (
            not self.sides.is_hand_written or self.attempts.seconds[repr(form)] < SLOW_SECONDS / 4
        )

    def forms(self) -> Iterator[Change]:
        """Each needs a new compile. Sizes show the most, so they get two turns."""
        sizes = self.of_sizes()
        return in_turn(sizes, self.of_calls(), sizes, self.of_layouts(), self.of_dtypes())

    @functools.cached_property
    def given_axes(self) -> list[Axis]:
        def is_valid(change: Change) -> bool:
            return self.has_time() and self.attempts.runs_in_eager(change)

        return find_axes(self.attempts.arguments, self.sides, is_valid, self.is_large)

    @functools.cached_property
    def axes(self) -> list[Axis]:
        cut = {tuple(resize.dimensions): resize.size for resize in self.base}
        return [
            replace(axis, given=cut.get(axis.dimensions, axis.given)) for axis in self.given_axes
        ]

    @functools.cached_property
    def result_limit(self) -> int | None:
        """None where the program cannot be watched."""
        work = Work()
        is_watched = self.attempts.runs_in_eager(self.change(draw=1), work)
        return max(GROWTH * work.largest, RESULT_ELEMENTS) if is_watched else None

    def of_calls(self) -> Iterator[Change]:
        """A second shape makes torch.compile treat the sizes that changed as symbols."""
        growths: list[Callable[[int], int]] = [
            lambda size: size + 2,
            lambda size: 2 * size,
            lambda size: size - 1,
        ]
        free = [axis for axis in self.axes if not axis.is_of_constructor]
        for axes in dict.fromkeys([tuple(free), *((axis,) for axis in free)]):
            for grow in growths[: 3 if len(axes) == len(free) else 1]:
                sizes = [axis.at(max(grow(axis.given), 1)) for axis in axes]
                if sizes and self.elements(sizes) <= self.input_limit:
                    yield self.change(sizes=sizes, second_call=True)

    def of_sizes(self) -> Iterator[Change]:
        for rank, sizes in enumerate(zip(*(sizes_for(axis.given) for axis in self.axes))):
            yield from filter(None, map(self.with_size, self.axes, sizes))
            if rank == 1 and len(self.axes) > 1:
                unequal = zip(self.axes, UNEQUAL_SIZES)
                yield self.change(
                    sizes=[axis.at(size) for axis, size in unequal if size != axis.given]
                )
            if rank == 2 and not self.sides.declared.unbroadcast:
                yield from self.of_broadcasts()

    def of_broadcasts(self) -> Iterator[Change]:
        for axis in self.axes:
            places = [place for place in axis.dimensions if place[0] != IN_CONSTRUCTOR]
            if len(places) > 1 and axis.given > 1:
                yield from (
                    self.change(sizes=[Resize([place], axis.given, 1, is_broadcast=True)])
                    for place in places
                )

    @functools.cached_property
    def input_limit(self) -> int:
        return max(GROWTH * self.elements([]), INPUT_ELEMENTS)

    def elements(self, sizes: list[Resize]) -> int:
        return elements_with(self.attempts.arguments, [*self.base, *sizes])

    def with_size(self, axis: Axis, size: int) -> Change | None:
        if size == axis.given or size >= self.too_long.get(axis, math.inf):
            return None
        if axis.is_of_constructor and not 0 < size <= max(LONGEST_IN_CONSTRUCTOR, axis.given + 1):
            return None
        sizes = [axis.at(size)]
        if size <= 2 * axis.given:
            return self.change(sizes=sizes)
        for other in sorted(self.axes, key=lambda other: -other.given):
            needs_room = size in LONG_SIZES or self.elements(sizes) > self.input_limit
            if needs_room and other != axis and other.given > SMALL_SIZE:
                cut = [*sizes, other.at(SMALL_SIZE)]
                sizes = (
                    cut
                    if self.attempts.runs_in_eager(self.change(sizes=[other.at(SMALL_SIZE)]))
                    else sizes
                )
        return self.if_affordable(axis, self.change(sizes=sizes))

    def if_affordable(self, axis: Axis, change: Change) -> Change | None:
        size = change.sizes[0].size
        is_too_large = self.elements(change.sizes) > self.input_limit or self.would_be_slow(
            axis, change
        )
        if not is_too_large and self.result_limit:
            work = Work(self.result_limit)
            self.attempts.runs_in_eager(change, work)
            is_too_large = work.largest > self.result_limit
        if is_too_large or (size in LONG_SIZES and not self.result_limit):
            self.too_long[axis] = size
            return None
        self.longest[axis] = change
        return change

    def would_be_slow(self, axis: Axis, change: Change) -> bool:
        """Triton's interpreter takes a millisecond or more for each program of a grid."""
        before = self.longest.get(axis)
        if before is None or not self.sides.is_hand_written:
            return False
        seconds = self.attempts.seconds.get(repr(before), 0)
        return seconds * change.sizes[0].size / before.sizes[0].size > SLOW_SECONDS

    def takes_layout(self, layout: str) -> bool:
        """A kernel that writes to its operands cannot have them share memory."""
        declared = self.sides.declared
        if layout == "expanded":
            return not (declared.contiguous or declared.unbroadcast or declared.in_place)
        if layout == SHARED:
            return not declared.in_place
        return layout == "offset" or not declared.contiguous

    def of_layouts(self) -> Iterator[Change]:
        yield from (self.change(layout=layout) for layout in filter(self.takes_layout, LAYOUTS))
        single = self.free[:MOST_SINGLE_ARGUMENTS] if len(self.free) > 1 else []
        for layout in filter(self.takes_layout, (SHARED, "transposed", "strided", "expanded")):
            yield from (self.change(layout=layout, argument=argument.number) for argument in single)

    def of_dtypes(self) -> Iterator[Change]:
        given = {argument.given.dtype for argument in self.free if not argument.is_index}
        if self.sides.is_cast:
            return
        floats = [name for name in FLOAT_TYPES if given & set(FLOATS)]
        integers = [name for name in INTEGER_TYPES if given & {*FLOATS, *INTEGERS}]
        # No kernel promises more digits than it was written for, or to take integers.
        if self.sides.is_hand_written:
            coarsest = max((torch.finfo(dtype).eps for dtype in given & set(FLOATS)), default=0)
            floats = [
                name
                for name in floats
                if torch.finfo(getattr(torch, name)).eps > max(coarsest, NARROW_ROUNDOFF)
            ]
            integers = []
        changes = (
            [self.change(dtype=name) for name in names if {name} != set(map(dtype_name, given))]
            for names in (floats, integers)
        )
        yield from in_turn(*changes)
