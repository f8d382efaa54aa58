"""What has been written of model.py so far, and source for plain values. values.py
writes the rest.
"""

from __future__ import annotations

import abc
import collections
import enum
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from .. import torch_private
from ..numerics.tensors import Converter, is_plain, is_subclass_instance
from .catalog import Catalog
from .expressions import scalar_source
from .source import Source, spread

LARGEST_ARRAY = 20_000
# Takes a value and a hint for its name, and returns an expression.
Write = Callable[[Any, str], str]


def blank(tensor: torch.Tensor) -> str:
    """A tensor to be filled from sd.pt."""
    dtype = (
        ""
        if tensor.dtype == torch.float32 == torch.get_default_dtype()
        else f", dtype={tensor.dtype}"
    )
    zeros = f"torch.zeros({tuple(tensor.shape)}{dtype}"
    if isinstance(tensor, torch.nn.Parameter):
        return (
            f"torch.nn.Parameter({zeros}){'' if tensor.requires_grad else ', requires_grad=False'})"
        )
    return f"{zeros}{', requires_grad=True' if tensor.requires_grad else ''})"


class BaseWriter(abc.ABC):
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.source = Source(catalog)
        self.known: dict[int, tuple[Any, str]] = {}  # Live objects that have an expression already.
        # By the id of the rebuilt tensor.
        self.snapshots: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
        self.roots: dict[str, Callable[[], Any]] = {}  # What the script could change between calls.
        self.provided: set[str] = set()
        self.copy = Converter("cpu", copy=True)

    def remember(self, value: object, expression: str) -> str:
        self.known[id(value)] = (value, expression)
        return expression

    def expression_of(self, value: object) -> str | None:
        return self.known[id(value)][1] if id(value) in self.known else None

    def blank(self, tensor: torch.Tensor) -> str:
        if is_subclass_instance(tensor) and is_plain(tensor):
            plain = blank(tensor.detach().as_subclass(torch.Tensor))
            cls = self.write(type(tensor))
            return f"{plain}.as_subclass({cls}).requires_grad_({tensor.requires_grad})"
        return blank(tensor)

    def keep(self, live: torch.Tensor, rebuilt: torch.Tensor, path: str) -> None:
        if torch_private.is_lazy(live):
            raise Refusal(
                "the model has lazy layers without weights yet; call it once before compiling it"
            )
        self.remember(live, path)
        self.snapshots[id(rebuilt)] = (rebuilt, self.copy(live), path)

    def assign(self, value: Any, hint: str, expression: str, name: str | None = None) -> str:
        name = name or self.source.new_name(hint, value)
        self.source.run(f"{name} = {expression}")
        self.roots.setdefault(name, lambda: value)
        return self.remember(value, name)

    @abc.abstractmethod
    def write(self, value: Any, hint: str = "value", name: str | None = None) -> str:
        """Return an expression for the value, after any statements that it needs."""

    def arguments(self, args: Args, kwargs: Kwargs, write: Write | None = None) -> list[str]:
        write = write or self.write
        return [
            *(write(arg, "value") for arg in args),
            *(f"{key}={write(arg, key)}" for key, arg in kwargs.items()),
        ]

    def literal(self, value: object, hint: str, write: Write | None = None) -> str | None:
        """None for a value that no single expression of its parts makes.

        `write` writes those parts.
        """
        write = write or self.write
        return (
            self.scalar(value)
            or self.sequence(value, hint, write)
            or self.mapping(value, hint, write)
            or self.array(value)
        )

    def scalar(self, value: Any) -> str | None:
        kind = type(value)
        if hasattr(kind, "stands_for_cuda") or (
            kind is str and re.fullmatch(r"cuda(:\d+)?", value)
        ):
            return "DEVICE"
        if kind is torch.device:
            return (
                'torch.device("cpu")'
                if self.catalog.placement.stays_on_cpu(value)
                else "torch.device(DEVICE)"
            )
        if kind in (range, slice, type(Ellipsis), torch.Size):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{self.write(kind)}.{value.name}"
        return None if kind.__module__ == "numpy" else scalar_source(value)

    def sequence(self, value: Any, hint: str, write: Write) -> str | None:
        kind = type(value)
        if kind is list:
            return spread("[", [write(item, hint) for item in value], "]")
        if kind is tuple:
            return spread(
                "(", [write(item, hint) for item in value], ",)" if len(value) == 1 else ")"
            )
        if kind in (set, frozenset):
            return spread(
                f"{kind.__name__}([", [write(item, hint) for item in sorted(value, key=repr)], "])"
            )
        if kind is collections.deque:
            return f"{self.write(kind)}({write(list(value), hint)}, {value.maxlen})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return spread(f"{self.write(kind)}(", [write(item, hint) for item in value], ")")
        return None

    def mapping(self, value: Any, hint: str, write: Write) -> str | None:
        kind = type(value)
        if kind not in (dict, collections.OrderedDict, collections.defaultdict):
            return None
        pairs = spread(
            "{",
            [f"{write(key, hint)}: {write(item, str(key))}" for key, item in value.items()],
            "}",
        )
        factory = (
            f"{self.write(value.default_factory)}, " if kind is collections.defaultdict else ""
        )
        return pairs if kind is dict else f"{self.write(kind)}({factory}{pairs})"

    def array(self, value: Any) -> str | None:
        kind = type(value)
        if kind.__module__ != "numpy" or not hasattr(value, "tolist") or value.size > LARGEST_ARRAY:
            return None
        numpy = self.source.module(sys.modules["numpy"])
        array = f"{numpy}.array({self.write(value.tolist())}, {str(value.dtype)!r})"
        return array if kind.__name__ == "ndarray" else f"{array}[()]"
