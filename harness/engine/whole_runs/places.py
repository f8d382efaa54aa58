"""Where in the user's program something happens: the module, the line and the caller."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ...core.files import is_users
from ...core.private_text import may_be_private
from ...core.whole_runs import Origin
from .. import torch_private
from ..torch_private import run_hooks

OURS = __name__.partition(".")[0]
# These only pass a call on to the function mode.
FORWARDING = {
    "torch.overrides",
    "torch._tensor",
    "torch.functional",
    "torch.nn.functional",
    "torch._jit_internal",
}
CONSTRUCTING = ("__init__", "reset_parameters", "apply", "_apply")
ORIGIN = "repromatrix origin"  # The key under which a node of autograd holds it.


def frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def line_of(frame: types.FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)[:80]}:{frame.f_lineno}"


def users_line() -> str | None:
    own = (frame for frame in frames_from(sys._getframe()) if is_users(frame.f_globals))
    return next(map(line_of, own), None)


def caller_outside_torch(frame: types.FrameType) -> str | None:
    """Returns the line that has called a function of torch, unless that is one of torch's own.

    Only such a line is sure to mean the same on both sides.
    """
    caller = next(one for one in frames_from(frame) if module_of(one) not in FORWARDING)
    return None if module_of(caller).partition(".")[0] in ("torch", OURS) else line_of(caller)


def initialiser() -> str | None:
    """Returns the name of the outermost function of torch.nn.init that is running."""
    frames = frames_from(sys._getframe())
    names = [frame.f_code.co_name for frame in frames if module_of(frame) == "torch.nn.init"]
    return names[-1] if names else None


def is_constructing_module() -> bool:
    for frame in frames_from(sys._getframe()):
        is_method = frame.f_code.co_name in CONSTRUCTING and "self" in frame.f_code.co_varnames
        if is_method and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
    return False


@functools.cache
def names_in_code(kind: type) -> set[str]:
    """Returns the attributes that the methods of a class use."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(one) for one in members if isinstance(one, types.FunctionType))
    codes = (one.__code__ for one in functions if isinstance(one, types.FunctionType))
    return {name for code in codes for name in code.co_names}


class ModuleNames:
    """A module is named as in `named_modules` of the outermost one that was called around it."""

    def __init__(self) -> None:
        self.names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self.keys: set[str] = set()  # The parts of names that no module's code spells out.

    def add(self, outermost: torch.nn.Module) -> bool:
        """Returns whether it is new."""
        if outermost in self.names:
            return False
        for name, module in outermost.named_modules():
            self.names.setdefault(module, run_hooks.without_wrappers(name))

        kinds: set[type] = {type(module) for module in outermost.modules()}
        spelled = {name for kind in kinds for name in names_in_code(kind)}
        named = (outermost.named_modules(), outermost.named_parameters(), outermost.named_buffers())
        parts = {part for name, _ in itertools.chain(*named) for part in name.split(".")}
        self.keys |= {part for part in parts - spelled if may_be_private(part)}
        return True

    def origin(self, module: torch.nn.Module | None, operator: str | None = None) -> Origin:
        if module is None:
            return Origin(operator=operator, line=users_line())
        kind = type(torch_private.uncompiled(module)).__name__
        return Origin(self.names.get(module) or kind, kind, operator, users_line())


def node_of(tensor: torch.Tensor) -> Any:
    """Torch refuses to say it of a view that was made without gradients and then written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def mark_nodes(results: list[torch.Tensor], is_new: Any, origin: Origin) -> None:
    """The backward formulas of a call then have the origin of that call."""
    waiting: list[Any] = list(map(node_of, results))
    while waiting:
        node = waiting.pop()
        if is_new(node) and ORIGIN not in node.metadata:
            node.metadata[ORIGIN] = origin
            waiting += [earlier for earlier, _ in node.next_functions]


def origin_of_node(node: Any) -> Origin:
    origin: Origin = node.metadata.get(ORIGIN) or Origin(operator=node.name())
    return origin
