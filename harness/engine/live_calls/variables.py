"""The variables that a function reads and writes outside itself: globals, closures and class
attributes.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...core.files import is_users
from ..numerics.walk import PRIMITIVES, global_path

ABSENT = object()


@dataclass(frozen=True)
class Variable:
    path: str
    owner: Any  # A dict of globals, or whatever has it as an attribute.
    name: str
    users: bool = True  # Only the user's own are compared.

    def get(self) -> Any:
        # The last is an empty cell's.
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            return (
                self.owner[self.name]
                if isinstance(self.owner, dict)
                else getattr(self.owner, self.name)
            )
        return ABSENT

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if not isinstance(self.owner, dict):
            delattr(self.owner, self.name) if value is ABSENT else setattr(
                self.owner, self.name, value
            )
        elif value is ABSENT:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value


@functools.cache
def names_used(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its globals, and all names including attributes."""
    inner = [
        names_used(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    ]
    own = (
        step.argval
        for step in dis.get_instructions(code)
        if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    )
    return frozenset(own).union(*(one[0] for one in inner)), frozenset(code.co_names).union(
        *(one[1] for one in inner)
    )


def module_variables(
    module: object, path: str, names: frozenset[str], depth: int = 3
) -> Iterator[Variable]:
    if depth and isinstance(module, types.ModuleType) and is_users(vars(module)):
        for name in sorted(names & vars(module).keys()):
            yield Variable(f"{path}.{name}", vars(module), name)
            yield from module_variables(vars(module)[name], f"{path}.{name}", names, depth - 1)


def variables_of(code: Any) -> Iterator[Variable]:
    if isinstance(code, type):
        for name, value in vars(code).items():
            if not name.startswith("_") and isinstance(
                value, (torch.Tensor, *PRIMITIVES, list, dict, set)
            ):
                yield Variable(f"{code.__name__}.{name}", code, name)
        return
    users = is_users(code.__globals__)
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
        yield Variable(global_path(name), cell, "cell_contents", users)
    if users:
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            yield Variable(f"{code.__name__}.{name}", code, name, name != "__dict__")
        read, mentioned = names_used(code.__code__)
        for name in sorted(read):
            yield Variable(global_path(name), code.__globals__, name)
            yield from module_variables(code.__globals__.get(name), name, mentioned)


def method_behind(member: object) -> object:
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else member
