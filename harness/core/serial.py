"""Dataclasses to JSON and back. Whatever is read is checked against its annotations."""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union

T = TypeVar("T")
Json = dict[str, object]
Reader = Callable[[Any], Any]
# Marks a group of fields that JSON holds among its owner's. The group is there if its first field is.
FLAT = {"flat": True}
SIMPLE = frozenset({str, int, float, bool, type(None)})


def to_json(value: object) -> Any:
    """A field that is None by default is left out while it is None."""
    if type(value) in SIMPLE:
        return value
    if dataclasses.is_dataclass(value):
        written: Json = {}
        for field in dataclasses.fields(value):
            if (part := getattr(value, field.name)) is not None or field.default is not None:
                written.update(to_json(part) if field.metadata else {field.name: to_json(part)})
        return written
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def from_json(kind: type[T], value: object) -> T:
    """Raises ValueError where the value is not of that kind. Unknown keys are ignored, and absent ones are None."""
    try:
        read: T = reader(kind)(value)  # type: ignore[arg-type]
    except (TypeError, KeyError) as error:
        raise ValueError(f"not a valid {kind}: {error}") from error
    return read


def checked(value: Any, fits: bool) -> Any:
    if not fits:
        raise TypeError(f"{value!r:.80} does not fit")
    return value


@functools.cache
def reader(kind: Any) -> Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return lambda value: checked(value, value in parts)
    if origin in (Union, getattr(types, "UnionType", Union)):  # Only ever a type or None.
        inner = reader(parts[0])
        return lambda value: None if value is None else inner(value)
    if origin is list:
        item = reader(parts[0])
        return lambda value: [item(one) for one in reader(list)(value)]
    if origin is tuple:
        return lambda value: tuple(reader(p)(v) for p, v in zip(parts, checked(value, len(value) == len(parts))))
    if origin is dict:
        item = reader(parts[1])
        return lambda value: {parts[0](key): item(one) for key, one in reader(dict)(value).items()}
    if kind is Any:
        return lambda value: value
    if dataclasses.is_dataclass(kind):
        return dataclass_reader(kind)
    if hasattr(kind, "__required_keys__"):  # A TypedDict.
        hints, needed = typing.get_type_hints(kind), kind.__required_keys__
        return lambda value: {key: reader(hints[key])(value[key]) for key in hints if key in needed or key in value}
    if issubclass(kind, enum.Enum):
        return lambda value: kind(value)
    return lambda value: checked(value, isinstance(value, (int, float) if kind is float else kind))


def dataclass_reader(kind: Any) -> Reader:
    hints, fields = typing.get_type_hints(kind), dataclasses.fields(kind)
    own = {field.name: reader(hints[field.name]) for field in fields if not field.metadata}
    groups = {field.name: typing.get_args(hints[field.name])[0] for field in fields if field.metadata}
    firsts = {name: dataclasses.fields(group)[0].name for name, group in groups.items()}
    absent = {field.name: None for field in fields if field.default is field.default_factory is dataclasses.MISSING}

    def read(value: Any) -> Any:
        given = {name: own[name](part) for name, part in {**absent, **reader(dict)(value)}.items() if name in own}
        return kind(**given, **{name: reader(groups[name])(value) for name in groups if firsts[name] in value})

    return read
