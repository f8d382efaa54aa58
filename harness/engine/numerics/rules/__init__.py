"""What kind of error each operator may make. Every module here lists its entries in RULES, and is
found by itself.

The rules are written by hand, not derived from torch's decompositions: a wrong decomposition would
otherwise excuse itself.
"""

from __future__ import annotations

import functools
import importlib
from fnmatch import fnmatchcase
from typing import Any

import torch

from ....core.files import modules_in
from ... import torch_private
from .base import Operator, OpRule
from .exact import Exact
from .pointwise import Pointwise
from .random import RandomDraw


@functools.cache
def table() -> dict[str, OpRule]:
    found: dict[str, OpRule] = {}
    for module in modules_in("engine/numerics/rules"):
        for rule in getattr(importlib.import_module(f"{__name__}.{module}"), "RULES", ()):
            for name in rule.names.split():
                if found.setdefault(name, rule) is not rule:
                    raise ValueError(f"{name} has two rules, one of them in {module}.py")
    return found


def named(name: str) -> OpRule | None:
    """A name beats a pattern, and a longer pattern a shorter one."""
    patterns = (pattern for pattern in table() if "*" in pattern and fnmatchcase(name, pattern))
    return table().get(name) or table().get(max(patterns, key=len, default=""))


def tagged(func: Any, name: str) -> OpRule:
    """For an operator of torch's that no rule names, go by what torch says of it."""
    aliases = (result.alias_info for result in torch_private.schema(func).returns)
    returns_view = any(alias is not None and not alias.is_write for alias in aliases)
    if returns_view or torch.Tag.inplace_view in func.tags:
        return Exact()
    if torch.Tag.nondeterministic_seeded in func.tags:
        return RandomDraw()
    # The foreach and in-place forms carry no tag, so ask the plain one.
    plain = getattr(torch.ops.aten, name, None)
    overloads = [getattr(plain, overload) for overload in plain.overloads()] if plain else []
    return (
        Pointwise()
        if any(torch.Tag.pointwise in overload.tags for overload in overloads)
        else OpRule()
    )


@functools.cache
def classify(func: Any) -> Operator:
    schema = torch_private.schema(func)
    namespace, _, full = schema.name.partition("::")
    name = full.removeprefix("_foreach_").removesuffix("_")
    if namespace in ("aten", "prims"):
        rule = named(name) or tagged(func, name)
    else:  # Rules spell these with their namespace.
        keys = (f"{namespace}::{name}", f"{namespace}::")
        rule = next((table()[key] for key in keys if key in table()), OpRule(opaque=True))
    written = frozenset(
        a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write
    )
    return Operator(
        func,
        name,
        rule,
        tuple(a.name for a in schema.arguments),
        written,
        full.startswith("_foreach_"),
    )
