"""Dataclasses to JSON and back. Whatever is read is checked against its annotations."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Json = dict[str, object]
Reader = Callable[[Any], Any]
# Marks a group of fields that JSON holds among its owner's. Where the group is optional, or one of
# several, it is the first one whose first field is there.
FLAT = {"flat": True}
SIMPLE = frozenset({str, int, float, bool, type(None)})


def is_flat(field: dataclasses.Field[object]) -> bool:
    return "flat" in field.metadata


def to_json(value: object) -> Any:
    if type(value) in SIMPLE:
        return value
    if dataclasses.is_dataclass(value):
        return fields_to_json(value, dataclasses.fields(value))
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def fields_to_json(owner: object, fields: Iterable[dataclasses.Field[object]]) -> Json:
    """A field that is None by default is left out while it is None."""
    written: Json = {}
    for field in fields:
        part = getattr(owner, field.name)
        if part is None and field.default is None:
            continue
        if is_flat(field):
            written.update(to_json(part))
        else:
            written[field.name] = to_json(part)
    return written


def from_json(kind: type[T], value: object) -> T:
    """Raises ValueError where the value is not of that kind.

    Unknown keys are ignored, and absent ones are None.
    """
    try:
        read: T = reader(kind)(value)  # type: ignore[arg-type]
    except (TypeError, KeyError) as error:
        raise ValueError(f"not a valid {kind}: {error}") from error
    return read


def checked(value: object, fits: bool) -> Any:
    if not fits:
        raise TypeError(f"{value!r:.80} does not fit")
    return value


@functools.cache
def reader(kind: Any) -> Reader:
    if typing.get_origin(kind) is not None:
        return generic_reader(typing.get_origin(kind), typing.get_args(kind))
    if kind is Any:
        return lambda value: value
    if dataclasses.is_dataclass(kind):
        return dataclass_reader(kind)
    if hasattr(kind, "__required_keys__"):
        return typed_dict_reader(kind)
    if issubclass(kind, enum.Enum):
        return lambda value: kind(value)
    accepted = (int, float) if kind is float else kind
    return lambda value: checked(value, isinstance(value, accepted))


def generic_reader(origin: object, parts: tuple[Any, ...]) -> Reader:
    if origin is Literal:
        return lambda value: checked(value, value in parts)
    if origin is tuple:
        return functools.partial(read_tuple, parts)
    if origin is dict:
        read_item = reader(parts[1])
        return lambda value: {
            parts[0](key): read_item(item) for key, item in reader(dict)(value).items()
        }
    read_item = reader(parts[0])
    if origin is list:
        return lambda value: [read_item(item) for item in reader(list)(value)]
    # A union is only ever of a type and None.
    return lambda value: None if value is None else read_item(value)


def read_tuple(kinds: tuple[object, ...], value: Any) -> tuple[object, ...]:
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(value)
    items = checked(value, len(value) == len(kinds))
    return tuple(reader(kind)(item) for kind, item in zip(kinds, items))


def typed_dict_reader(kind: Any) -> Reader:
    hints = typing.get_type_hints(kind)

    def read(value: Any) -> Json:
        keys = [key for key in hints if key in kind.__required_keys__ or key in value]
        return {key: reader(hints[key])(value[key]) for key in keys}

    return read


def first_key(group: Any) -> str:
    first = dataclasses.fields(group)[0]
    return first_key(typing.get_type_hints(group)[first.name]) if is_flat(first) else first.name


def group_reader(kind: Any) -> Reader:
    """It is given the JSON of the group's owner."""
    if typing.get_origin(kind) is None:
        return reader(kind)
    alternatives = [group for group in typing.get_args(kind) if group is not type(None)]
    readers = {first_key(group): reader(group) for group in alternatives}

    def read(owner: Json) -> object:
        for key, read_group in readers.items():
            if key in owner:
                return read_group(owner)
        return None

    return read


def dataclass_reader(kind: Any) -> Reader:
    hints = typing.get_type_hints(kind)
    groups = {}
    own = {}
    absent: Json = {}
    for field in dataclasses.fields(kind):
        if is_flat(field):
            groups[field.name] = group_reader(hints[field.name])
            continue
        own[field.name] = reader(hints[field.name])
        if field.default is field.default_factory is dataclasses.MISSING:
            absent[field.name] = None

    def read(value: Any) -> object:
        given = {**absent, **reader(dict)(value)}
        arguments = {name: own[name](part) for name, part in given.items() if name in own}
        for name, read_group in groups.items():
            arguments[name] = read_group(value)
        return kind(**arguments)

    return read
