"""The tensors among a call's arguments, and what may be done to each."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.failures import Refusal
from ...core.variants import Variation
from ...core.words import listing
from ..bundles.codec import StoredCall, is_tagged
from ..numerics.tensors import is_plain, is_subclass_instance
from ..numerics.walk import attribute

Path = tuple[object, ...]  # The keys and positions that lead from a call to one of its tensors.
Replace = Callable[[Path, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Argument:
    number: int
    path: Path
    name: str
    given: torch.Tensor
    # Its values select or count something, so they stay within the given range.
    is_index: bool = False
    is_pinned: bool = False
    bounds: tuple[float, float] | None = None


def map_tensors(value: Any, replace: Replace, path: Path) -> Any:
    if isinstance(value, torch.Tensor):
        return (
            replace(path, value) if is_plain(value) and not is_subclass_instance(value) else value
        )
    if type(value) in (list, tuple):
        return type(value)(
            map_tensors(item, replace, (*path, index)) for index, item in enumerate(value)
        )
    # The second holds a tensor's bits.
    if type(value) is not dict or (is_tagged(value) and "dtype" in value):
        return value
    return {key: map_tensors(item, replace, (*path, key)) for key, item in value.items()}


def map_call(call: StoredCall, replace: Replace) -> StoredCall:
    return {
        **call,
        **{part: map_tensors(call[part], replace, (part,)) for part in ("args", "kwargs")},
    }


def tensors_of(call: StoredCall) -> dict[Path, torch.Tensor]:
    found: dict[Path, torch.Tensor] = {}
    map_call(call, found.setdefault)
    return found


def parameters_of(program: Any) -> list[inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(getattr(program, "forward", program)).parameters.values())
    return []


def name_of_parameter(key: object, parameters: list[inspect.Parameter]) -> str:
    """Returns the name for a position or a keyword."""
    if not isinstance(key, int):
        return str(key) if any(one.name == key for one in parameters) else f"kwargs[{key!r}]"
    positional = [
        one.name
        for one in parameters
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]
    return positional[key] if key < len(positional) else f"args[{key}]"


def name_of(path: Path, call: StoredCall, parameters: list[inspect.Parameter]) -> str:
    """Names an argument as the program's own code would write it."""
    part, first, *steps = path
    name = name_of_parameter(first, parameters)
    holder = call[str(part)][first]
    is_field = False
    for step in steps:
        if not is_tagged(holder):
            name = attribute(name, str(step)) if is_field else f"{name}[{step!r}]"
        is_field = is_tagged(holder) and step == "fields"
        holder = holder[step]
    return name


def is_named(name: str, wanted: str) -> bool:
    """A container's name stands for all the tensors in it."""
    return name == wanted or name.startswith((f"{wanted}[", f"{wanted}."))


def require_known(names: list[str], asked_for: Sequence[str], purpose: str) -> None:
    for wanted in asked_for:
        if not any(is_named(name, wanted) for name in names):
            known = f"Its tensors are {listing(names)}" if names else "It has none"
            raise Refusal(f'the program has no tensor argument "{wanted}" {purpose}. {known}')


def arguments_of(call: StoredCall, program: object, variation: Variation) -> Iterator[Argument]:
    tensors = tensors_of(call)
    parameters = parameters_of(program)
    names = [name_of(path, call, parameters) for path in tensors]
    require_known(names, [*variation.pinned, *variation.bounds], "to pin or to bound")
    for number, (name, (path, tensor)) in enumerate(zip(names, tensors.items())):
        is_pinned = any(is_named(name, wanted) for wanted in variation.pinned)
        bounds = next(
            (pair for wanted, pair in variation.bounds.items() if is_named(name, wanted)), None
        )
        yield Argument(number, path, name, tensor.detach(), is_pinned=is_pinned, bounds=bounds)
