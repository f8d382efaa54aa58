"""From a failing variant to the least change that fails,
and to the condition under which it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...core.judge import judge
from ...core.variants import Change, Resize
from ...core.words import sentences
from ..numerics.tensors import dtype_name
from .attempts import Attempts, Tried
from .describing import axis_name

OTHER_DTYPES = {
    "uint8": ("int8", "int32"),
    "int8": ("uint8", "int32"),
    "int16": ("int32",),
    "int32": ("int64",),
    "int64": ("int32",),
    "float16": ("bfloat16", "float32"),
    "bfloat16": ("float16", "float32"),
    "float32": ("float64",),
    "float64": ("float32",),
}
NAMED_CONTRASTS = 3
NO_POWER_OF_TWO = "not a power of two"


def without_a_part(change: Change) -> Iterator[Change]:
    if change.values:
        yield replace(
            change, values=None, scale=None, argument=change.argument if change.layout else None
        )
    for resize in reversed(change.sizes):
        yield replace(change, sizes=[other for other in change.sizes if other is not resize])
    if change.second_call:
        yield replace(change, second_call=False)
    if change.layout:
        yield replace(change, layout=None, argument=None)
    if change.dtype:
        yield replace(change, dtype=None)


def with_size(change: Change, size: int) -> Change:
    """Along its first axis."""
    first, *rest = change.sizes
    return replace(
        change, sizes=[replace(first, size=size), *rest] if size != first.given else rest
    )


def rule_of(fails: dict[int, bool]) -> str | None:
    """What all the failing sizes have in common, and no passing one has."""
    failing = [size for size, has_failed in fails.items() if has_failed]
    passing = [size for size, has_failed in fails.items() if not has_failed]
    if len(failing) < 2 or not passing:
        return None
    if min(failing) > max(passing):
        return f"{min(failing)} or more"
    if max(failing) < min(passing):
        return f"{max(failing)} or less"
    block = math.gcd(*passing) if len(passing) > 1 else 0
    if (
        block > 1
        and all(size % block for size in failing)
        and not all(map(is_power_of_two, passing))
    ):
        return f"not a multiple of {block}"
    if (
        len(passing) > 1
        and all(map(is_power_of_two, passing))
        and not any(map(is_power_of_two, failing))
    ):
        return NO_POWER_OF_TWO
    return None


def is_power_of_two(size: int) -> bool:
    return size & (size - 1) == 0


class Narrowing:
    """Every statement that it makes is about variants that were run."""

    def __init__(self, attempts: Attempts, failure: Tried, has_time: Callable[[], bool]) -> None:
        self.attempts = attempts
        self.failure = failure
        self.has_time = has_time
        self.seen: dict[str, Tried] = {}
        self.rule: str | None = None

    def attempt(self, change: Change) -> Tried | None:
        """None where nothing can be said of it."""
        is_known = repr(change) in self.attempts.log.known
        if not is_known and not self.has_time():
            return None
        tried = self.attempts.attempt(change)
        if tried.outcome not in ("passed", "failed"):
            return None
        self.seen[repr(change)] = tried
        return tried

    def takes(self, change: Change) -> bool:
        """Go on from this one, if it fails in the same way."""
        tried = self.attempt(change)
        if tried is None or tried.outcome != "failed" or tried.key != self.failure.key:
            return False
        self.failure = tried
        return True

    def drop_parts(self) -> None:
        while any(map(self.takes, without_a_part(self.failure.change))):
            pass  # Each round drops a part, so it ends.
        self.seen = {}

    def run(self) -> None:
        self.narrow_to_one_argument()
        self.narrow_scale()
        if (change := self.failure.change).sizes and not change.sizes[0].is_broadcast:
            self.explore_sizes(change, passing=change.sizes[0].given, failing=change.sizes[0].size)
        for other in [self.failure.change, *without_a_part(self.failure.change)]:
            self.attempt(other)
        self.contrast_dtypes()

    def narrow_to_one_argument(self) -> None:
        change = self.failure.change
        arguments = self.attempts.arguments
        if (
            change.argument is None
            and len(arguments) > 1
            and (change.layout or change.values not in (None, "fresh"))
        ):
            any(self.takes(replace(change, argument=argument.number)) for argument in arguments[:4])

    def narrow_scale(self) -> None:
        """Narrows the scale by powers of ten, towards 1. An error that fades on the way is shown
        where it is plain.
        """
        change = self.failure.change
        grade = judge(self.failure.evidence).severity
        exponent = round(math.log10(change.scale or 1))
        for nearer in reversed(range(0, exponent, 1 if exponent > 0 else -1)):
            tried = self.attempt(replace(change, scale=10.0**nearer))
            if tried is None or tried.outcome == "passed":
                return
            if judge(tried.evidence).severity == grade:
                self.takes(tried.change)

    def explore_sizes(self, change: Change, passing: int, failing: int) -> None:
        """Find two neighbours of which one fails, and then whether a bound or a block size lies
        behind that.
        """
        fails: dict[int, bool] = {}

        def probe(size: int) -> bool | None:
            tried = self.attempt(with_size(change, size)) if size > 0 else None
            if tried:
                fails[size] = tried.outcome == "failed"
            return fails.get(size)

        probe(passing)
        probe(failing)
        middle = passing + (1 if failing > passing else -1)
        while abs(failing - passing) > 1 and (has_failed := probe(middle)) is not None:
            passing, failing = (passing, middle) if has_failed else (middle, failing)
            middle = (passing + failing) // 2
        if self.failure.change.sizes:
            self.takes(with_size(change, failing))
        self.probe_blocks(probe, passing, failing)
        if rule_of(fails) == NO_POWER_OF_TWO:  # It is easily true of a few sizes by chance.
            for size in (3, 5, 6, 12, 24):
                probe(size)
        outcomes = self.outcomes_by_size(change) | set(fails.items())
        fails = dict(outcomes)
        if len(fails) == len(outcomes) and (rule := rule_of(fails)):
            name = axis_name(change.sizes[0], self.attempts.arguments).partition(" = ")[0]
            self.rule = (
                f"Of the {len(fails)} sizes that were tried, "
                f"it fails exactly where {name} is {rule}."
            )

    def outcomes_by_size(self, change: Change) -> set[tuple[int, bool]]:
        """Whether each size of its first axis has failed, in all variants that differ from it only
        in sizes.
        """
        outcomes = set()
        for tried in self.attempts.tried.values():
            is_alike = (
                replace(tried.change, sizes=[]) == replace(change, sizes=[])
                and not tried.change.is_empty
            )
            sizes = [
                one.size
                for one in tried.change.sizes
                if one.dimensions == change.sizes[0].dimensions
            ]
            # Where other sizes have changed too, a failure may be theirs.
            counts = tried.outcome == "passed" or (
                tried.outcome == "failed" and len(tried.change.sizes) == 1
            )
            if is_alike and sizes and counts:
                outcomes.add((sizes[0], tried.outcome == "failed"))
        return outcomes

    def probe_blocks(self, probe: Callable[[int], bool | None], passing: int, failing: int) -> None:
        if failing < passing:
            probe(failing - 1)
            probe(2 * passing + 1)
            return
        probe(passing - 1)
        if probe(2 * passing) is False and probe(3 * passing) is False:
            step = passing // 2
            while step > 1 and probe(passing + step) is False:
                step //= 2

    def contrast_dtypes(self) -> None:
        change = self.failure.change
        dtypes = {
            dtype_name(one.given.dtype) for one in self.attempts.arguments if not one.is_index
        }
        if (
            self.attempts.sides.is_hand_written
            or self.attempts.sides.is_cast
            or not (change.dtype or len(dtypes) == 1)
        ):
            return
        for dtype in OTHER_DTYPES.get(change.dtype or min(dtypes), ()):
            self.attempt(replace(change, dtype=None if {dtype} == dtypes else dtype))

    def contrasts(self) -> list[Tried]:
        """The passing variants that are nearest to the failing one."""
        own = self.failure.change
        passing = [
            tried
            for tried in self.seen.values()
            if tried.outcome == "passed" and tried.change != Change()
        ]
        of_other_sizes = [
            tried for tried in passing if tried.change.sizes != own.sizes and own.sizes
        ]
        nearest = sorted(of_other_sizes, key=lambda tried: distance(tried.change.sizes, own.sizes))[
            :1
        ]
        return [*nearest, *(tried for tried in passing if tried not in of_other_sizes)][
            :NAMED_CONTRASTS
        ]

    def condition(self) -> str:
        contrasts = "; with ".join(tried.text for tried in self.contrasts())
        return sentences(
            f"It fails with {self.failure.text}.",
            self.rule,
            contrasts and f"It passes with {contrasts}.",
        )


def distance(sizes: list[Resize], own: list[Resize]) -> int:
    first = own[0]
    size = next(
        (resize.size for resize in sizes if resize.dimensions == first.dimensions), first.given
    )
    return abs(size - first.size)
