"""State that a snapshot does not hold, such as a counter in an installed package, and what a
repetition does to it.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import types
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from ...core.failures import CannotRepeat
from ...core.files import is_standard
from ..numerics.tensors import bitwise_equal, is_plain
from ..numerics.uncopied import name_of_type
from .variables import ABSENT, Variable, names_used

# They keep caches, settings and random generators. The last two are put back after each repetition.
TRUSTED = {
    "torch",
    "functorch",
    "torchgen",
    "triton",
    "sympy",
    "numpy",
    "filelock",
    __name__.partition(".")[0],
}
DEPTH = 3
MOST_PARTS = 1000  # Of one container, that are looked into.
LARGEST_TENSOR = 1 << 20
CONTAINERS = (dict, list, set, collections.deque)


def is_trusted(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    package = str(namespace.get("__name__")).partition(".")[0]
    is_built_in = file is None and namespace.get("__spec__") is not None
    return package in TRUSTED or is_built_in or (isinstance(file, str) and is_standard(file))


def contents_of(holder: Any) -> list[Any]:
    if isinstance(holder, Variable):
        return [holder.get()]
    if isinstance(holder, torch.Tensor):
        return [holder.detach().clone()]
    if isinstance(holder, dict):
        return [part for item in list(dict.items(holder)) for part in item]
    return list(holder)


@dataclass(frozen=True)
class Saved:
    """What a variable, a container or a tensor held at one moment."""

    holder: Any
    contents: list[Any]
    package: str

    def again(self) -> Saved:
        return Saved(self.holder, contents_of(self.holder), self.package)

    def has_changed(self) -> bool:
        if isinstance(self.holder, torch.Tensor):
            return not bitwise_equal(self.holder.detach(), self.contents[0])
        now = contents_of(self.holder)
        return len(now) != len(self.contents) or not all(map(operator.is_, now, self.contents))

    def restore(self) -> None:
        holder = self.holder
        if isinstance(holder, Variable):
            holder.set(self.contents[0])
        elif isinstance(holder, torch.Tensor):
            holder.data.copy_(self.contents[0])
        elif isinstance(holder, dict):
            holder.clear()
            for key, value in zip(self.contents[::2], self.contents[1::2]):
                holder[key] = value
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(self.contents)


class OutsideState:
    """As each function is first entered, it saves what that function's globals lead to."""

    def __init__(self, copied: Collection[Variable]) -> None:
        self.variables = {(id(variable.owner), variable.name) for variable in copied}
        self.seen: dict[int, object] = {}
        self.saved: list[Saved] = []

    def enter(self, frame: types.FrameType) -> None:
        if is_trusted(frame.f_globals):
            return
        read, mentioned = names_used(frame.f_code)
        for name in read:
            self.save_variable(frame.f_globals, name, mentioned, DEPTH)

    def save_variable(
        self, namespace: dict[str, Any], name: str, mentioned: frozenset[str], depth: int
    ) -> None:
        package = str(namespace.get("__name__")).partition(".")[0]
        value = namespace.get(name, ABSENT)
        if (id(namespace), name) not in self.variables:
            self.variables.add((id(namespace), name))
            self.saved.append(Saved(Variable(name, namespace, name), [value], package))
            self.save(value, package, DEPTH)
        if depth and issubclass(type(value), types.ModuleType) and not is_trusted(vars(value)):
            for attribute in mentioned & vars(value).keys():
                self.save_variable(vars(value), attribute, mentioned, depth - 1)

    def save(self, value: Any, package: str, depth: int) -> None:
        kind = type(value)
        if (
            not depth
            or id(value) in self.seen
            or issubclass(kind, (types.ModuleType, types.FunctionType))
        ):
            return
        self.seen[id(value)] = value
        if hasattr(kind, "__next__") and not hasattr(kind, "write") and depth == DEPTH:
            raise CannotRepeat(
                f"it may advance a {name_of_type(kind)} that the package {package} keeps"
            )
        for part in self.save_own_contents(value, package)[:MOST_PARTS]:
            self.save(part, package, depth - 1)

    def save_own_contents(self, value: Any, package: str) -> list[object]:
        """Returns its parts."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if is_plain(value) and not value.is_meta and value.nbytes <= LARGEST_TENSOR:
                self.saved.append(Saved(value, contents_of(value), package))
            return []
        if issubclass(kind, type):
            return self.save_class_attributes(value, package)
        holder = value if issubclass(kind, CONTAINERS) else attributes_of(value)
        if holder is None:
            return []
        self.saved.append(Saved(holder, contents_of(holder), package))
        return self.saved[-1].contents

    def save_class_attributes(self, kind: type, package: str) -> list[object]:
        if str(kind.__module__).partition(".")[0] != package:
            return []
        data = {
            name: value
            for name, value in vars(kind).items()
            if isinstance(value, (int, float, *CONTAINERS))
        }
        data = {
            name: value for name, value in data.items() if (id(kind), name) not in self.variables
        }
        self.saved += [
            Saved(Variable(name, kind, name), [value], package) for name, value in data.items()
        ]
        return list(data.values())

    def changed(self) -> list[Saved]:
        return [saved for saved in self.saved if saved.has_changed()]


def attributes_of(value: object) -> dict[str, object] | None:
    if str(type(value).__module__).partition(".")[0] in ("logging", *TRUSTED):
        return None
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        return attributes if isinstance(attributes, dict) else None
    return None
