"""What has been written of model.py so far, and source for plain values. values.py writes the rest."""

from __future__ import annotations

import abc
import collections
import enum
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from ..core.failures import Refusal
from ..numerics.tensors import Converter, is_plain, is_subclass_instance
from .catalog import Catalog
from .source import Source, spread

LARGEST_ARRAY = 20_000


def blank(tensor: torch.Tensor) -> str:
    """A tensor to be filled from sd.pt."""
    dtype = "" if tensor.dtype == torch.float32 == torch.get_default_dtype() else f", dtype={tensor.dtype}"
    zeros = f"torch.zeros({tuple(tensor.shape)}{dtype}"
    if isinstance(tensor, torch.nn.Parameter):
        return f"torch.nn.Parameter({zeros}){'' if tensor.requires_grad else ', requires_grad=False'})"
    return f"{zeros}{', requires_grad=True' if tensor.requires_grad else ''})"


class BaseWriter(abc.ABC):
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.source = catalog, Source(catalog)
        self.known: dict[int, tuple[Any, str]] = {}  # Live objects that have an expression already.
        self.snapshots: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}  # By the id of the rebuilt tensor.
        self.roots: dict[str, Callable[[], Any]] = {}  # What the script could change between calls.
        self.provided: set[str] = set()
        self.copy = Converter("cpu", copy=True)

    def remember(self, value: Any, expression: str) -> str:
        self.known[id(value)] = (value, expression)
        return expression

    def expression_of(self, value: Any) -> str | None:
        return self.known[id(value)][1] if id(value) in self.known else None

    def blank(self, tensor: torch.Tensor) -> str:
        if is_subclass_instance(tensor) and is_plain(tensor):
            plain = blank(tensor.detach().as_subclass(torch.Tensor))
            return f"{plain}.as_subclass({self.write(type(tensor))}).requires_grad_({tensor.requires_grad})"
        return blank(tensor)

    def keep(self, live: torch.Tensor, rebuilt: torch.Tensor, path: str) -> None:
        if isinstance(live, torch.nn.parameter.UninitializedTensorMixin):
            raise Refusal("the model has lazy layers without weights yet; call it once before compiling it")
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

    def arguments(self, args: Any, kwargs: dict[str, Any], write: Callable[[Any, str], str] | None = None) -> list[str]:
        write = write or self.write
        return [*(write(arg, "value") for arg in args), *(f"{key}={write(arg, key)}" for key, arg in kwargs.items())]

    def literal(self, value: Any, hint: str, write: Callable[[Any, str], str] | None = None) -> str | None:
        write, kind = write or self.write, type(value)
        if hasattr(kind, "stands_for_cuda") or (kind is str and re.fullmatch(r"cuda(:\d+)?", value)):
            return "DEVICE"
        if kind is torch.device:
            return 'torch.device("cpu")' if self.catalog.placement.stays_on_cpu(value) else "torch.device(DEVICE)"
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind in (bool, int, float, complex, str, bytes, type(None), range, slice, type(Ellipsis)):
            return repr(value)
        if kind in (torch.dtype, torch.layout, torch.memory_format, torch.Size):
            return repr(value)
        if kind in (list, tuple, set, frozenset):
            items = [write(item, hint) for item in (value if kind in (list, tuple) else sorted(value, key=repr))]
            if kind is tuple:
                return spread("(", items, ",)" if len(items) == 1 else ")")
            return spread("[", items, "]") if kind is list else spread(f"{kind.__name__}([", items, "])")
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            pairs = spread("{", [f"{write(key, hint)}: {write(item, str(key))}" for key, item in value.items()], "}")
            factory = f"{self.write(value.default_factory)}, " if kind is collections.defaultdict else ""
            return pairs if kind is dict else f"{self.write(kind)}({factory}{pairs})"
        if kind is collections.deque:
            return f"{self.write(kind)}({write(list(value), hint)}, {value.maxlen})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return spread(f"{self.write(kind)}(", [write(item, hint) for item in value], ")")
        if isinstance(value, enum.Enum):
            return f"{self.write(kind)}.{value.name}"
        if kind.__module__ == "numpy" and hasattr(value, "tolist") and value.size <= LARGEST_ARRAY:
            array = (
                f"{self.source.module(__import__('numpy'))}.array({self.write(value.tolist())}, {str(value.dtype)!r})"
            )
            return array if kind.__name__ == "ndarray" else f"{array}[()]"
        return None
