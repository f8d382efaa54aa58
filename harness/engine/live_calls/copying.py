"""How each object that a call can reach gets into its copies.

An object is shared with them only if it is known not to change, and copied only if that is known to
be harmless. For any other, a copy of the call gets a stand-in that refuses to be used.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import logging
import os
import pickle
import re
import threading
import types
import weakref
from typing import Any

import torch

from .. import torch_private
from ..numerics.walk import RUNNERS, fields
from ..torch_private.compiled_functions import compiles, context_of
from .side_effects import is_file_being_written

CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType, types.CodeType)
DESCRIPTORS = (
    property,
    staticmethod,
    classmethod,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
CONSTANTS = (
    enum.Enum,
    re.Pattern,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.finfo,
    torch.iinfo,
)
# A repetition is kept from logging, from setting variables and from talking to other ranks, so it
# may hold these.
GUARDED = (logging.Logger, contextvars.ContextVar, type(os.environ))
SHARED = (*CODE, *DESCRIPTORS, *CONSTANTS, *GUARDED, torch.jit.ScriptFunction)
# By the module of their class: operators, graphs and compiled code, symbols, and torch's handles on
# devices.
SHARED_BY_MODULE = (
    "torch._dynamo",
    "torch._inductor",
    "torch._ops",
    "torch._library",
    "torch._higher_order_ops",
    "torch.fx",
    "torch.export",
    "torch._C._distributed_c10d",
    "torch.distributed.distributed_c10d",
    "torch.cuda.streams",
    "torch.backends",
    "sympy",
    "typing",
    *RUNNERS,
)
# Their objects stand for something outside themselves, which a copy would wait for or act on.
CONNECTED = {
    "threading",
    "queue",
    "multiprocessing",
    "concurrent",
    "asyncio",
    "socket",
    "subprocess",
    "logging",
}
# The native types of these packages can be pickled without effect, if they can be at all.
NATIVE_VALUES = {
    "builtins",
    "types",
    "collections",
    "functools",
    "itertools",
    "operator",
    "array",
    "decimal",
    "datetime",
    "random",
    "io",
    "numpy",
    "torch",
}
LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
BOUND_NATIVE = (types.BuiltinMethodType, types.MethodWrapperType)


class Treatment(enum.Enum):
    SHARE = "share"
    COPY = "copy"
    # Each copy of the call gets its own: of a tensor or a TorchScript module, or a file's sink.
    REPLACE = "replace"
    WITHHOLD = "withhold"


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0].lstrip("_")


def is_written_in_python(kind: type) -> bool:
    """Whether all that one of its objects holds is in attributes.

    Python refuses to make any other in this way.
    """
    if hasattr(kind, "__del__") or native_base(kind) is not object:
        return False
    try:
        object.__new__(kind)
    except TypeError:
        return False
    return True


def native_base(kind: type) -> type:
    """The class that decides what its objects are made of."""
    return next(
        base
        for base in kind.__mro__
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def reduced(value: object) -> object:
    """None where pickle cannot take it apart."""
    with contextlib.suppress(Exception):
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return None


def is_singleton(value: object) -> bool:
    """Pickle refers to one by its name."""
    has_own_way = type(value).__reduce__ is not object.__reduce__
    return type(value) is object or (has_own_way and isinstance(reduced(value), str))


def holds_its_object(function: object) -> bool:
    """Whether it is a compiled method, which would act on the original if it were shared with a
    copy.
    """
    return compiles(context_of(function)) and not isinstance(
        torch_private.unwrapped(function), CODE
    )


def treatment_of_native_method(method: Any) -> Treatment:
    """A function of an extension module has that, or some record of its own, as its object."""
    owner = method.__self__
    is_function = (
        owner is None
        or isinstance(owner, (type, types.ModuleType))
        or not hasattr(owner, method.__name__)
    )
    if is_function or treatment_of(owner) is Treatment.SHARE:
        return Treatment.SHARE
    return Treatment.WITHHOLD if treatment_of(owner) is Treatment.WITHHOLD else Treatment.COPY


def treatment_of_instance(value: object) -> Treatment:
    kind = type(value)
    if kind.__module__.startswith(SHARED_BY_MODULE) or torch_private.is_triton_kernel(value):
        return Treatment.SHARE
    is_mapped_file = any(base.__name__ == "memmap" for base in kind.__mro__)
    if is_mapped_file or not CONNECTED.isdisjoint(map(package_of, kind.__mro__)):
        return Treatment.WITHHOLD
    if is_singleton(value):
        return Treatment.SHARE
    if is_written_in_python(kind):
        return Treatment.COPY
    frees_something = hasattr(kind, "__del__") and kind.__module__ != "_io"
    is_value = (
        not frees_something
        and package_of(native_base(kind)) in NATIVE_VALUES
        and reduced(value) is not None
    )
    return Treatment.COPY if is_value else Treatment.WITHHOLD


def treatment_of(value: object) -> Treatment:
    kind = type(value)
    if kind is weakref.ref:
        return Treatment.SHARE if value() is None else Treatment.COPY  # type: ignore[operator]
    if kind in (*weakref.ProxyTypes, types.MappingProxyType, types.MethodType, *LOCKS):
        return Treatment.COPY
    if kind in BOUND_NATIVE:
        return treatment_of_native_method(value)
    if issubclass(kind, (torch.Tensor, torch.jit.ScriptModule)) or is_file_being_written(value):
        return Treatment.REPLACE
    if issubclass(kind, SHARED):
        return Treatment.COPY if holds_its_object(value) else Treatment.SHARE
    return Treatment.COPY if issubclass(kind, torch.nn.Module) else treatment_of_instance(value)


def fill(made: object, attributes: dict[str, object]) -> None:
    own = getattr(made, "__dict__", None) if type(made).__dictoffset__ else None
    for name, value in attributes.items():
        if own is None or isinstance(getattr(type(made), name, None), types.MemberDescriptorType):
            object.__setattr__(made, name, value)
        else:
            own[name] = value


def with_attributes(value: object, attributes: dict[str, object]) -> Any:
    """As it is: an object's own way of being pickled may leave parts out, refuse, or connect to
    something.
    """
    return object.__new__, (type(value),), attributes, None, None, fill


def recipe_for(value: Any) -> Any:
    """How pickle is to copy it, in the form of `__reduce__`.

    NotImplemented leaves that to the object.
    """
    kind = type(value)
    if kind is types.MethodType:
        return types.MethodType, (value.__func__, value.__self__)
    if kind is weakref.ref:
        return weakref.ref, (value(),)
    if kind in weakref.ProxyTypes:
        return weakref.proxy, (value.__repr__.__self__,)
    if kind is types.MappingProxyType:
        return types.MappingProxyType, (dict(value),)
    if kind in LOCKS:
        return LOCKS[kind], ()
    return with_attributes(value, fields(value)) if is_written_in_python(kind) else NotImplemented
