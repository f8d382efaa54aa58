"""The contents of input.pt: arguments in a form that every release loads with `weights_only=True`.

Tensors, numbers, strings, None, lists, tuples and dicts stand for themselves. Anything else is a
dict with one of the tags below; docs/bundles.md lists them.
"""

from __future__ import annotations

import collections
import enum
import functools
import importlib
import pickle
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...core.failures import Refusal, Unavailable
from .. import torch_private
from ..numerics.tensors import (
    INTEGER_OF_SIZE,
    Converter,
    dtype_name,
    is_plain,
    is_subclass_instance,
    subclass_fields,
)
from ..numerics.walk import MODEL_MODULE, fields

if TYPE_CHECKING:
    from typing import TypeGuard

PORTABLE = re.compile(r"bool|uint8|int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)")
# The user's own arguments, and the modes and state that they were passed in.
StoredCall = dict[str, Any]
TAG = "__kind__"


def tag_of(value: object) -> str | None:
    """The kind of value that a stored dict stands for. None for a value that stands for itself."""
    return value.get(TAG) if isinstance(value, dict) else None


def is_tagged(value: object) -> TypeGuard[dict[str, Any]]:
    return tag_of(value) is not None


def tensor_with_traits(data: object, **traits: object) -> dict[str, object]:
    return {TAG: "tensor", "data": data, **traits}


def load_tensor_file(path: Path, mmap: bool = False) -> Any:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        return torch.load(str(path), weights_only=True, map_location="cpu", mmap=mmap and zipped)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise Refusal(
            f"{path.name} needs full unpickling{f' (for {named[1]})' if named else ''}, "
            "which can run any code, "
            "or is not in torch's zip format. "
            "If you trust it, load it once with torch.load(..., weights_only=False) and "
            "save only tensors, numbers, lists and dicts (for a model, its state_dict())."
        ) from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        if isinstance(error, RuntimeError) and "allocate" in str(error):
            raise
        raise Refusal(
            f"{path.name} is damaged or is not a torch file ({str(error)[:150]}). Save it again."
        ) from error


def resolve(name: str) -> Any:
    module, _, qualified = name.partition(":")
    return functools.reduce(getattr, qualified.split("."), importlib.import_module(module))


def library_name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


class Encoder:
    """Takes a snapshot of one call's arguments. `refer` names what model.py itself provides."""

    def __init__(
        self,
        refer: Callable[[Any], str | None],
        name_class: Callable[[type], str] = library_name,
        stays_on_cpu: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        self.refer = refer
        self.name_class = name_class
        self.stays_on_cpu = stays_on_cpu
        self.copy = Converter("cpu", copy=True)
        self.done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            wide = type(value) is int and abs(value) >= 1 << 63
            return {TAG: "int", "value": str(value)} if wide else value
        if id(value) not in self.done:
            self.done[id(value)] = (value, NotImplemented)
            self.done[id(value)] = (value, self.encode(value))
        if self.done[id(value)][1] is NotImplemented:
            raise Refusal(
                f"an argument of type {type(value).__name__} contains itself; pass the "
                "tensors in it instead"
            )
        return self.done[id(value)][1]

    def encode(self, value: Any) -> object:
        if (name := self.refer(value)) is not None:
            return {TAG: "state", "path": name}
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if (
            type(value) is dict
            and TAG not in value
            and all(type(key) in (str, int, bool) for key in value)
        ):
            return {key: self(item) for key, item in value.items()}
        special = self.special(value)
        return special if special is not None else self.instance(value)

    def tensor(self, value: torch.Tensor) -> Any:
        if value.is_nested or value.is_meta or hasattr(value, "__tensor_flatten__"):
            raise Refusal(
                f"a {type(value).__name__} argument cannot be stored; build it inside "
                "the compiled function"
            )
        data = self.copy(value)
        extras = dict[str, Any]()
        if not PORTABLE.fullmatch(dtype_name(data.dtype)) and is_plain(data):
            extras["dtype"] = dtype_name(data.dtype)
            data = data.view(INTEGER_OF_SIZE[data.element_size()])
        elif value.requires_grad:
            data.requires_grad_()
        traits = {
            "marks": torch_private.shape_marks(value),
            "cpu": self.stays_on_cpu(value),
            "computed": not value.is_leaf,
            "parameter": isinstance(value, torch.nn.Parameter),
        }
        extras.update({name: trait for name, trait in traits.items() if trait})
        if is_subclass_instance(value):
            extras["class"] = self.name_class(type(value))
            extras["fields"] = {name: self(part) for name, part in subclass_fields(value).items()}
        return tensor_with_traits(data, **extras) if extras else data

    def special(self, value: Any) -> dict[str, object] | None:
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return {TAG: "torch", "name": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {TAG: "device", "cpu": True} if self.stays_on_cpu(value) else {TAG: "device"}
        if isinstance(value, enum.Enum):
            return {TAG: "enum", "class": self.name_class(type(value)), "name": value.name}
        if type(value).__module__ == "numpy":
            return {
                TAG: "numpy",
                "dtype": str(value.dtype),
                "value": self(value.tolist()),
                "shape": list(value.shape),
                "scalar": type(value).__name__ != "ndarray",
            }
        return self.built_in(value)

    def built_in(self, value: Any) -> dict[str, object] | None:
        if isinstance(value, str):
            is_device = hasattr(value, "stands_for_cuda")
            return {TAG: "device", "text": True} if is_device else {TAG: "str", "value": str(value)}
        if isinstance(value, (slice, range)):
            return {TAG: type(value).__name__, "parts": self([value.start, value.stop, value.step])}
        if isinstance(value, complex):
            return {TAG: "complex", "parts": [value.real, value.imag]}
        if type(value) in (set, frozenset, bytes, torch.Size):
            return {TAG: type(value).__name__, "items": self(list(value))}
        if value is Ellipsis:
            return {TAG: "ellipsis"}
        if isinstance(value, type):
            return {TAG: "class", "class": self.name_class(value)}
        return None

    def instance(self, value: Any) -> dict[str, Any]:
        items = None
        if isinstance(value, dict):
            items = [[self(key), self(item)] for key, item in value.items()]
        elif isinstance(value, (list, tuple, collections.deque)):
            items = self(list(value))
        elif isinstance(value, (types.FunctionType, types.MethodType)) or not (
            hasattr(value, "__dict__") or fields(value)
        ):
            raise Refusal(
                f"an argument of type {type(value).__name__} cannot be stored; pass "
                "tensors and plain values"
            )
        state = {name: self(part) for name, part in fields(value).items()}
        return {
            TAG: "object",
            "class": self.name_class(type(value)),
            "items": items,
            "fields": state,
        }


class Decoder:
    """Builds fresh arguments from the stored ones, on a device and in a dtype."""

    def __init__(self, convert: Converter, lookup: Callable[[str], Any]) -> None:
        self.convert = convert
        self.lookup = lookup
        self.on_cpu = (
            self
            if convert.device == "cpu"
            else Decoder(Converter("cpu", convert.dtype, True), lookup)
        )
        self.done: dict[int, Any] = {}
        # By the id of the computed tensor that stands before each.
        self.leaves: dict[int, torch.Tensor] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self.done:
            self.done[id(value)] = self.decode(value)
        return self.done[id(value)]

    def decode(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            data = self.convert(value)
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter(data, value.requires_grad)
            return data.requires_grad_() if value.requires_grad else data
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, dict):
            return (
                self.tagged(value)
                if TAG in value
                else type(value)((key, self(item)) for key, item in value.items())
            )
        return value

    def tagged(self, value: dict[str, Any]) -> Any:
        if value.get("cpu") and self.on_cpu is not self:
            return self.on_cpu(value)
        kind = value[TAG]
        makers: dict[str, Callable[[], Any]] = {
            "tensor": lambda: self.tensor(value),
            "object": lambda: self.instance(value),
            "state": lambda: self.lookup(value["path"]),
            "torch": lambda: self.constant(value["name"]),
            "device": lambda: (
                self.convert.device if value.get("text") else torch.device(self.convert.device)
            ),
            "enum": lambda: resolve(value["class"])[value["name"]],
            "class": lambda: resolve(value["class"]),
            "numpy": lambda: self.array(value),
            "int": lambda: int(value["value"]),
            "str": lambda: value["value"],
            "ellipsis": lambda: Ellipsis,
        }
        spread: dict[str, Any] = {"slice": slice, "range": range, "complex": complex}
        gathered: dict[str, Any] = {
            "set": set,
            "frozenset": frozenset,
            "bytes": bytes,
            "Size": torch.Size,
        }
        if kind in spread:
            return spread[kind](*self(value["parts"]))
        if kind in gathered:
            return gathered[kind](self(value["items"]))
        if kind not in makers:
            raise Refusal(
                f"input.pt holds a value of the unknown kind {kind!r}; upgrade repromatrix"
            )
        return makers[kind]()

    def constant(self, name: str) -> Any:
        if not hasattr(torch, name):
            raise Unavailable(f"torch {torch.__version__} lacks torch.{name}")
        return getattr(torch, name)

    def array(self, value: dict[str, Any]) -> object:
        array = (
            importlib.import_module("numpy")
            .array(self(value["value"]), dtype=value["dtype"])
            .reshape(value["shape"])
        )
        return array[()] if value["scalar"] else array

    def tensor(self, value: dict[str, Any]) -> torch.Tensor:
        tensor: torch.Tensor = value["data"].clone() if value.get("fixed") else self(value["data"])
        if "dtype" in value:
            tensor = tensor.view(self.constant(value["dtype"]))
        if "class" in value:
            requires_grad = tensor.requires_grad
            tensor = tensor.detach().as_subclass(resolve(value["class"]))
            vars(tensor).update(self(value["fields"]))
            tensor.requires_grad = requires_grad
        elif value.get("parameter"):
            tensor = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
        if value.get("computed"):  # Unlike a leaf, it may be changed in place.
            leaf = tensor
            with torch.enable_grad():
                tensor = leaf.clone()
            if tensor.stride() != leaf.stride():
                tensor = leaf  # A gapped or expanded layout matters more.
            self.leaves[id(tensor)] = leaf
        torch_private.apply_shape_marks(tensor, value.get("marks", {}))
        return tensor

    def instance(self, value: dict[str, Any]) -> Any:
        cls = resolve(value["class"])
        items = self(value["items"])
        if issubclass(cls, tuple):
            made = cls(*items) if hasattr(cls, "_fields") else cls(items)
        else:
            made = cls.__new__(cls)
            if issubclass(cls, dict):
                base: Any = (
                    collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
                )
                for key, item in items:
                    base.__setitem__(made, key, item)
            elif items is not None:
                made.extend(items)
        for name, part in value["fields"].items():
            object.__setattr__(made, name, self(part))
        return made


def script_class_name(name: str) -> str:
    return f"{MODEL_MODULE}:{name}"


# Of a first call: other sizes among a kernel file's `get_init_inputs()`, by position.
CONSTRUCTOR = "constructor"


def calls_of(stored: Any) -> list[StoredCall]:
    """Bring each form of input.pt to a list of calls."""
    if isinstance(stored, dict) and "__calls__" in stored:
        calls = stored["__calls__"]
        if (
            not isinstance(calls, (list, tuple))
            or not calls
            or not all(isinstance(call, dict) for call in calls)
        ):
            raise Refusal(
                'input.pt: "__calls__" must be a non-empty list of {"args": [...], "kwargs": {...}}'
            )
        known = {
            "args",
            "kwargs",
            "grad",
            "autocast",
            "rng",
            "device_rng",
            "on_device",
            "backward_of_sum",
            "state",
        }
        known.add(CONSTRUCTOR)
        for call in calls:
            if set(call) - known:
                raise Refusal(
                    f"input.pt: a call has the unknown key {min(map(str, set(call) - known))!r}"
                )
            if not isinstance(call.get("args", ()), (list, tuple)) or not isinstance(
                call.get("kwargs", {}), dict
            ):
                raise Refusal('input.pt: a call\'s "args" must be a list and its "kwargs" a dict')
        return [{"args": [], "kwargs": {}, **call} for call in calls]
    if isinstance(stored, dict) and TAG not in stored:
        return [{"args": [], "kwargs": stored}]
    return [{"args": list(stored) if isinstance(stored, (list, tuple)) else [stored], "kwargs": {}}]


def without_random_state(call: StoredCall) -> StoredCall:
    return {key: value for key, value in call.items() if key not in ("rng", "device_rng")}
