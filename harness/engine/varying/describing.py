"""A change in words. They follow "with"."""

from __future__ import annotations

from ...core.variants import IN_CONSTRUCTOR, Change, Resize
from ...core.words import listing, number
from .arguments import Argument
from .inputs import earlier_like
from .layouts import LAYOUTS, SHARED
from .values import PATTERNS


def axis_name(resize: Resize, arguments: list[Argument]) -> str:
    places = [
        (number, dimension) for number, dimension in resize.dimensions if number != IN_CONSTRUCTOR
    ]
    names = [f"{arguments[number].name}.shape[{dimension}]" for number, dimension in places]
    return " = ".join(names[:3]) or f"the constructor's {resize.given}"


def describe_size(resize: Resize, arguments: list[Argument]) -> str:
    name = axis_name(resize, arguments)
    if all(number == IN_CONSTRUCTOR for number, _ in resize.dimensions):
        return f"{resize.size} in place of {name}"
    return (
        f"{name} = {resize.size}{' (in the constructor too)' if resize.is_of_constructor else ''}"
    )


def describe_values(change: Change, arguments: list[Argument]) -> str:
    assert change.values
    text = PATTERNS[change.values].text.format(
        f" at about {number(change.scale)}" if change.scale else ""
    )
    is_of_one = change.argument is not None and not change.layout
    return f"{text} in {arguments[change.argument or 0].name}" if is_of_one else text


def describe_layout(change: Change, arguments: list[Argument]) -> str:
    assert change.layout
    if change.argument is None:
        name = arguments[0].name if len(arguments) == 1 else "the inputs"
        return f"{name} {LAYOUTS[change.layout].text}"
    argument = arguments[change.argument]
    if change.layout == SHARED:
        twin = earlier_like(argument, arguments) or argument
        return f"one tensor as both {twin.name} and {argument.name}"
    return f"{argument.name} {LAYOUTS[change.layout].text}"


def describe(change: Change, arguments: list[Argument]) -> str:
    resized = [resize.dimensions for resize in change.sizes]
    base = [resize for resize in change.base if resize.dimensions not in resized]
    parts = [describe_size(resize, arguments) for resize in change.sizes]
    if change.dtype:
        parts.append(f"dtype {change.dtype}")
    if change.layout:
        parts.append(describe_layout(change, arguments))
    if change.values:
        parts.append(describe_values(change, arguments))
    if change.parameters:
        parts.append("random parameters in place of zeros and ones")
    text = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "the given input"
    if base:
        text = f"{text}, cut to {listing(describe_size(resize, arguments) for resize in base)}"
    return f"a second call that has {text}" if change.second_call else text
