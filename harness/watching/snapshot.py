"""A copy of all that a call can reach, from which eager can be run again and again without touching the original.

Pickle finds and copies the objects. Code cannot be copied, so the variables that it reads (globals, closures, class
attributes) are pointed at the copies for as long as a run lasts.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dis
import functools
import io
import logging
import math
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import torch_private
from ..core.failures import Refusal
from ..core.files import is_users
from ..numerics.clock import as_it_runs_now
from ..numerics.tensors import Converter, is_plain
from ..numerics.walk import PRIMITIVES, RUNNERS, Slot, argument_slots, global_path, gradient_slots, walk
from ..torch_private.compiled_functions import compiled_later, compiles, context_of
from .side_effects import is_file_being_written, sink_like

ABSENT = object()
OURS = f"{__name__.partition('.')[0]}."
CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType, types.CodeType)
SHARED = (*CODE, weakref.ref, logging.Logger, torch.jit.ScriptModule, torch.dtype, torch.device)
COMPILERS_OWN = ("torch._dynamo", "torch._inductor", "torch._ops", "torch._library", "torch.fx", "torch.export")
COPIES = 6  # The snapshot, the copy that runs, and a float64 one of 16-bit values.
UNCOPIED = {types.GeneratorType: "a generator", threading.local: "thread-local state"}


@dataclass(frozen=True)
class Variable:
    path: str
    owner: Any  # A dict of globals, or whatever has it as an attribute.
    name: str
    users: bool = True  # Only the user's own are compared.

    def get(self) -> Any:
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # The last is an empty cell's.
            return self.owner[self.name] if isinstance(self.owner, dict) else getattr(self.owner, self.name)
        return ABSENT

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if not isinstance(self.owner, dict):
            delattr(self.owner, self.name) if value is ABSENT else setattr(self.owner, self.name, value)
        elif value is ABSENT:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value


@functools.cache
def names_used(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its globals, and all names including attributes."""
    inner = [names_used(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return frozenset(own).union(*(one[0] for one in inner)), frozenset(code.co_names).union(*(one[1] for one in inner))


def module_variables(module: object, path: str, names: frozenset[str], depth: int = 3) -> Iterator[Variable]:
    if depth and isinstance(module, types.ModuleType) and is_users(vars(module)):
        for name in sorted(names & vars(module).keys()):
            yield Variable(f"{path}.{name}", vars(module), name)
            yield from module_variables(vars(module)[name], f"{path}.{name}", names, depth - 1)


def variables_of(code: Any) -> Iterator[Variable]:
    if isinstance(code, type):
        for name, value in vars(code).items():
            if not name.startswith("_") and isinstance(value, (torch.Tensor, *PRIMITIVES, list, dict, set)):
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


def same(value: Any) -> object:
    return value


def require_memory(needed: float, allowed: float) -> None:
    if needed > allowed:
        left = f"{max(allowed, 0) / 1e6:,.0f} MB"
        raise Refusal(f"judging it would take about {needed / 1e6:,.0f} MB, and the memory limit leaves {left}")


def holds_its_object(function: object) -> bool:
    """Whether it is a compiled method, which would act on the original if it were shared with a copy."""
    return compiles(context_of(function)) and not isinstance(torch_private.unwrapped(function), CODE)


def fill(module: torch.nn.Module, fields: dict[str, object]) -> None:
    vars(module).update(fields)


class Saver(pickle.Pickler):
    """Leaves out tensors, and what is shared between the original and its copies."""

    def __init__(self, file: io.BytesIO, keeps_compiled: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.keeps_compiled = keeps_compiled
        self.kept: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.code: list[Any] = []  # Whose variables are still to be saved.

    def is_kept(self, value: object) -> bool:
        if isinstance(value, (torch.Tensor, *SHARED)) or value is ABSENT:
            return not holds_its_object(value)
        if isinstance(value, (torch.nn.Module, types.MethodType)):
            return False
        if (what := UNCOPIED.get(type(value))) is not None:
            raise Refusal(f"it uses {what}, which cannot be copied")
        if type(value).__module__.startswith(COMPILERS_OWN + RUNNERS) or type(value).__name__ == "_Environ":
            return True
        if hasattr(type(value), "__del__") or torch_private.is_triton_kernel(value):
            return True  # A copy would close or free what the original owns.
        try:
            return isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
        except Exception:  # A lock, a file, a process group.
            return True

    def persistent_id(self, value: object) -> int | None:
        if type(value) in (*PRIMITIVES, tuple, list, dict, set, frozenset, bytearray, pickle.PickleBuffer):
            return None
        if id(value) not in self.numbers:
            if not self.is_kept(value):
                return None
            self.numbers[id(value)] = len(self.kept)
            self.kept.append(value)
            self.find_code(torch_private.unwrapped(value))
        return self.numbers[id(value)]

    def find_code(self, value: object) -> None:
        if isinstance(value, types.FunctionType) and not value.__globals__.get("__name__", "").startswith(OURS):
            self.code.append(value)
        for cls in value.__mro__ if isinstance(value, type) else ():
            if cls not in self.code and is_users(getattr(sys.modules.get(cls.__module__), "__dict__", {})):
                self.code.append(cls)
                for member in vars(cls).values():
                    self.find_code(torch_private.unwrapped(method_behind(member)))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType, (value.__func__, value.__self__)
        if not isinstance(value, (torch.nn.Module, types.FunctionType)):
            return NotImplemented
        context = context_of(value)
        inner = torch_private.unwrapped(value)
        if isinstance(value, types.FunctionType):
            return (compiled_later, (context, inner)) if self.keeps_compiled else (same, (inner,))
        if inner is not value:
            return context if context and (self.keeps_compiled or not compiles(context)) else same, (inner,)
        fields = dict(vars(value)) if self.keeps_compiled else torch_private.eager_fields(value)
        # As it is: a module's own way of being pickled may retrace it, or refuse.
        return object.__new__, (type(value),), fields, None, None, fill


class Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any], tensors: dict[int, torch.Tensor]) -> None:
        super().__init__(file)
        self.kept = kept
        self.tensors = tensors

    def persistent_load(self, number: int) -> object:
        value = self.tensors.get(number, self.kept[number])
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value)
        return sink_like(value) if is_file_being_written(value) else as_it_runs_now(value)


class Attach(torch.autograd.Function):
    """Makes a tensor the result of a leaf, in its own memory, so that it may be written to as the original may."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(values)
        return values

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


class TensorCopier:
    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.converters: dict[torch.device, Converter] = {}
        self.dtype = dtype

    def values(self, tensor: torch.Tensor) -> torch.Tensor:
        convert = self.converters.setdefault(tensor.device, Converter(str(tensor.device), self.dtype, copy=True))
        return convert(tensor)

    def __call__(self, tensor: torch.Tensor, is_leaf: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the copy, and the leaf that its gradient reaches."""
        copy = self.values(tensor)
        if type(tensor) is torch.nn.Parameter:
            copy = torch.nn.Parameter(copy, tensor.requires_grad)
        elif type(copy) is not type(tensor):
            copy = copy.as_subclass(type(tensor))
        if is_plain(tensor):
            vars(copy).update(vars(tensor))
        if tensor.requires_grad and not is_leaf and is_plain(tensor):
            leaf = copy.new_zeros(()).expand(copy.shape).requires_grad_()
            return Attach.apply(copy, leaf), leaf
        if tensor.is_leaf and tensor.grad is not None:
            copy.grad = self.values(tensor.grad)
        return copy.requires_grad_(tensor.requires_grad), copy


def size_of(tensors: Collection[torch.Tensor]) -> int:
    """In bytes, with their gradients."""
    held = [*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None)]
    return sum({torch_private.storage_id(t): t.untyped_storage().nbytes() for t in held if is_plain(t)}.values())


@dataclass
class CallObjects:
    """The original, or a copy while it is in place."""

    target: Any
    args: Any
    kwargs: dict[str, Any]
    variables: list[Variable]
    leaves: dict[int, torch.Tensor]  # By the number of the tensor in the snapshot.

    def inputs(self) -> list[Slot]:
        return argument_slots(self.args, self.kwargs)

    def state(self) -> list[Slot]:
        seen: dict[int, Any] = {}
        values = [("model", getattr(self.target, "__self__", self.target))]
        values += [(variable.path, variable.get()) for variable in self.variables if variable.users]
        data = [(path, value) for path, value in values if value is not ABSENT and not isinstance(value, CODE)]
        slots = [slot for path, value in data for slot in walk(value, path, seen)]
        return slots + gradient_slots(slots)

    def paths(self, slots: list[Slot]) -> dict[int, str]:
        """Of its tensors, by number, given its inputs and state."""
        found = {id(slot.value): slot.path for slot in reversed(slots)}
        return {number: found.get(id(tensor), f"tensor{number}") for number, tensor in self.leaves.items()}


class Snapshot:
    def __init__(
        self, target: Any, args: Any, kwargs: dict[str, object], memory: float = math.inf, keeps_compiled: bool = False
    ) -> None:
        """Unless it `keeps_compiled`, copies of compiled modules and methods are plain ones."""
        file = io.BytesIO()
        variables = dict[tuple[int, str], Variable]()
        saver = Saver(file, keeps_compiled)
        taken = collections.Counter[str]()
        saver.dump((target, args, kwargs))
        for code in saver.code:  # It grows meanwhile.
            for variable in variables_of(code):
                if (key := (id(variable.owner), variable.name)) not in variables:
                    taken[variable.path] += 1  # Several functions may each have an `x`.
                    suffix = f"@{taken[variable.path]}" if taken[variable.path] > 1 else ""
                    variables[key] = replace(variable, path=variable.path + suffix)
                    saver.dump(variable.get())
        self.pickled = file.getvalue()
        self.kept = saver.kept
        self.code = saver.code
        tensors = {number: value for number, value in enumerate(self.kept) if isinstance(value, torch.Tensor)}
        if any(map(torch.nn.parameter.is_lazy, tensors.values())):
            raise Refusal("it has lazy layers without weights yet; call it once first")
        self.variables = list(variables.values())
        self.is_leaf = {n: t.is_leaf for n, t in tensors.items()}
        self.original = CallObjects(target, args, kwargs, self.variables, tensors)
        self.requiring_grad = [number for number, tensor in tensors.items() if tensor.requires_grad]
        self.all_plain = all(map(is_plain, tensors.values()))
        self.size = len(self.pickled) + size_of(tensors.values())
        require_memory(COPIES * self.size, memory)
        copier = TensorCopier()
        self.tangents: dict[int, torch.Tensor] = {}
        for number, tensor in tensors.items():
            self.kept[number] = copier(tensor, True)[0]
            if torch_private.in_dual_level() and (tangent := torch_private.tangent_of(tensor)) is not None:
                self.tangents[number] = copier.values(tangent)

    def paths(self) -> dict[int, str]:
        return self.original.paths(self.original.inputs() + self.original.state())

    @contextlib.contextmanager
    def copied_tensors(self, dtype: torch.dtype | None) -> Iterator[dict[int, tuple[torch.Tensor, torch.Tensor]]]:
        """The program may have left its dual level by now, and tangents live only within one."""
        copier = TensorCopier(dtype)
        copies = {number: copier(self.kept[number], is_leaf) for number, is_leaf in self.is_leaf.items()}
        needs_level = self.tangents and not torch_private.in_dual_level()
        with forward_ad.dual_level() if needs_level else contextlib.nullcontext():
            for number, tangent in self.tangents.items():
                primal, leaf = copies[number]
                copies[number] = forward_ad.make_dual(primal, copier.values(tangent)), leaf
            yield copies

    @contextlib.contextmanager
    def copy(self, dtype: torch.dtype | None = None) -> Iterator[CallObjects]:
        with self.copied_tensors(dtype) as copies, contextlib.ExitStack() as stack:
            loader = Loader(io.BytesIO(self.pickled), self.kept, {number: copy for number, (copy, _) in copies.items()})
            target, args, kwargs = loader.load()
            for variable in self.variables:
                stack.callback(variable.set, variable.get())
                variable.set(loader.load())
            yield CallObjects(
                target, args, kwargs, self.variables, {number: leaf for number, (_, leaf) in copies.items()}
            )
