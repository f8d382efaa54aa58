"""A copy of all that a call can reach, from which eager can be run again and again without touching
the original.

Pickle finds and copies the objects. Code cannot be copied, so the variables that it reads (globals,
closures, class attributes) are pointed at the copies for as long as a run lasts. That is done only
while no other thread could look.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import math
import pickle
import sys
import types
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.autograd import forward_ad

from ...core.call import Args, Kwargs
from ...core.failures import CannotRepeat, Refusal
from ...core.files import is_users
from .. import torch_private
from ..numerics.clock import as_it_runs_now
from ..numerics.tensors import Converter, is_plain
from ..numerics.uncopied import Uncopied
from ..numerics.walk import PRIMITIVES, Slot, argument_slots, gradient_slots, optimized_slots, walk
from ..torch_private.compiled_functions import compiled_later, compiles, context_of
from .copying import CODE, Treatment, recipe_for, treatment_of, with_attributes
from .side_effects import is_file_being_written, sink_like
from .threads import OURS, has_other_threads
from .variables import ABSENT, Variable, method_behind, variables_of

COPIES = 6  # The snapshot, the copy that runs, and a float64 one of 16-bit values.
PICKLED_AS_IS = (*PRIMITIVES, tuple, list, dict, set, frozenset, bytearray, pickle.PickleBuffer)
OTHER_THREADS = (
    "the job has other threads, which would see its variables while they point at copies"
)


def same(value: Any) -> object:
    return value


def require_memory(needed: float, allowed: float) -> None:
    if needed > allowed:
        left = f"{max(allowed, 0) / 1e6:,.0f} MB"
        raise Refusal(
            f"judging it would take about {needed / 1e6:,.0f} MB, "
            f"and the memory limit leaves {left}"
        )


def is_trained(value: object) -> bool:
    return issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer))


class Saver(pickle.Pickler):
    """Leaves out all that is not copied by pickle."""

    def __init__(self, file: io.BytesIO, keeps_compiled: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.keeps_compiled = keeps_compiled
        self.kept: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.withheld: set[int] = set()  # By their numbers.
        self.code: list[Any] = []  # Whose variables are still to be saved.

    def treatment(self, value: object) -> Treatment:
        """A hand-written candidate is there to be called, so it keeps its sessions, handles and
        libraries.
        """
        treatment = treatment_of(value)
        is_candidates_own = self.keeps_compiled and not hasattr(type(value), "__next__")
        return (
            Treatment.SHARE if treatment is Treatment.WITHHOLD and is_candidates_own else treatment
        )

    def persistent_id(self, value: object) -> int | None:
        if type(value) in PICKLED_AS_IS:
            return None
        if id(value) not in self.numbers:
            treatment = self.treatment(value)
            if treatment is Treatment.COPY:
                return None
            self.numbers[id(value)] = len(self.kept)
            self.kept.append(value)
            if treatment is Treatment.WITHHOLD:
                self.withheld.add(self.numbers[id(value)])
            else:
                self.find_code(torch_private.unwrapped(value))
        return self.numbers[id(value)]

    def find_code(self, value: object) -> None:
        if isinstance(value, types.FunctionType) and not value.__globals__.get(
            "__name__", ""
        ).startswith(f"{OURS}."):
            self.code.append(value)
        for cls in value.__mro__ if isinstance(value, type) else ():
            if cls not in self.code and is_users(
                getattr(sys.modules.get(cls.__module__), "__dict__", {})
            ):
                self.code.append(cls)
                for member in vars(cls).values():
                    self.find_code(torch_private.unwrapped(method_behind(member)))

    def reducer_override(self, value: object) -> Any:
        if not issubclass(type(value), (torch.nn.Module, types.FunctionType)):
            return recipe_for(value)
        context = context_of(value)
        inner = torch_private.unwrapped(value)
        if isinstance(value, types.FunctionType):
            return (compiled_later, (context, inner)) if self.keeps_compiled else (same, (inner,))
        if inner is not value:
            keeps_context = context and (self.keeps_compiled or not compiles(context))
            return context if keeps_context else same, (inner,)
        return with_attributes(
            value, dict(vars(value)) if self.keeps_compiled else torch_private.eager_fields(value)
        )


class Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any], replaced: dict[int, object]) -> None:
        super().__init__(file)
        self.kept = kept
        self.replaced = replaced

    def persistent_load(self, number: int) -> object:
        if number in self.replaced:
            return self.replaced[number]
        value = self.kept[number]
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value)
        return sink_like(value) if is_file_being_written(value) else as_it_runs_now(value)


class Attach(torch.autograd.Function):
    """Makes a tensor the result of a leaf, in its own memory, so that it may be written to as the
    original may.
    """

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
        convert = self.converters.setdefault(
            tensor.device, Converter(str(tensor.device), self.dtype, copy=True)
        )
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
    """Returns the size of the tensors in bytes, with their gradients."""
    held = [
        *tensors,
        *(tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None),
    ]
    return sum(
        {
            torch_private.storage_id(t): t.untyped_storage().nbytes() for t in held if is_plain(t)
        }.values()
    )


@dataclass
class CallObjects:
    """The original, or a copy while it is in place."""

    target: Any
    args: Any
    kwargs: dict[str, Any]
    variables: list[Variable]
    leaves: dict[int, torch.Tensor]  # By the number of the tensor in the snapshot.

    # By id: the objects that no copy has.
    withheld: dict[int, object] = field(default_factory=dict)

    def inputs(self) -> list[Slot]:
        return argument_slots(self.args, self.kwargs)

    def roots(self) -> Iterator[tuple[str, object]]:
        """Of a library's closure, only a model or an optimizer counts, as in a step that a
        scheduler has wrapped.
        """
        yield "model", getattr(self.target, "__self__", self.target)
        for variable in self.variables:
            if variable.users:
                yield variable.path, variable.get()
        for variable in self.variables:
            value = variable.get()
            held = value() if type(value) is weakref.ref else value
            if not variable.users and is_trained(held):
                yield (variable.path if held is value else f"{variable.path}()"), held

    def state(self) -> list[Slot]:
        seen = dict(self.withheld)
        data = [
            (path, value)
            for path, value in self.roots()
            if value is not ABSENT and not isinstance(value, CODE)
        ]
        slots = [slot for path, value in data for slot in walk(value, path, seen)]
        slots += optimized_slots(slots)
        return slots + gradient_slots(slots)

    def paths(self, slots: list[Slot]) -> dict[int, str]:
        """Returns the paths of its tensors, by number, given its inputs and state."""
        found = {id(slot.value): slot.path for slot in reversed(slots)}
        return {
            number: found.get(id(tensor), f"tensor{number}")
            for number, tensor in self.leaves.items()
        }


class Snapshot:
    def __init__(
        self,
        target: Any,
        args: Args,
        kwargs: Kwargs,
        memory: float = math.inf,
        keeps_compiled: bool = False,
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
        tensors = {
            number: value
            for number, value in enumerate(self.kept)
            if isinstance(value, torch.Tensor)
        }
        if any(map(torch.nn.parameter.is_lazy, tensors.values())):
            raise Refusal("it has lazy layers, which get their weights only in a first call")
        self.variables = list(variables.values())
        self.is_leaf = {n: t.is_leaf for n, t in tensors.items()}
        self.withheld = {number: type(self.kept[number]) for number in saver.withheld}
        withheld = {id(self.kept[number]): self.kept[number] for number in saver.withheld}
        self.original = CallObjects(target, args, kwargs, self.variables, tensors, withheld)
        self.has_open_files = any(map(is_file_being_written, self.kept))
        self.is_repeatable = False  # Until a run has shown that.
        self.requiring_grad = [number for number, tensor in tensors.items() if tensor.requires_grad]
        self.all_plain = all(map(is_plain, tensors.values()))
        self.size = len(self.pickled) + size_of(tensors.values())
        require_memory(COPIES * self.size, memory)
        copier = TensorCopier()
        self.tangents: dict[int, torch.Tensor] = {}
        for number, tensor in tensors.items():
            self.kept[number] = copier(tensor, True)[0]
            if (
                torch_private.in_dual_level()
                and (tangent := torch_private.tangent_of(tensor)) is not None
            ):
                self.tangents[number] = copier.values(tangent)

    def paths(self) -> dict[int, str]:
        return self.original.paths(self.original.inputs() + self.original.state())

    @contextlib.contextmanager
    def copied_tensors(
        self, dtype: torch.dtype | None
    ) -> Iterator[dict[int, tuple[torch.Tensor, torch.Tensor]]]:
        """The program may have left its dual level by now, and tangents live only within one."""
        copier = TensorCopier(dtype)
        copies = {
            number: copier(self.kept[number], is_leaf) for number, is_leaf in self.is_leaf.items()
        }
        needs_level = self.tangents and not torch_private.in_dual_level()
        with forward_ad.dual_level() if needs_level else contextlib.nullcontext():
            for number, tangent in self.tangents.items():
                primal, leaf = copies[number]
                copies[number] = forward_ad.make_dual(primal, copier.values(tangent)), leaf
            yield copies

    @contextlib.contextmanager
    def copy(self, dtype: torch.dtype | None = None) -> Iterator[CallObjects]:
        """Raises CannotRepeat if the run has used an object that could not be copied."""
        uses: list[str] = []
        stand_ins: dict[int, object] = {
            number: Uncopied(kind, uses) for number, kind in self.withheld.items()
        }
        with self.copied_tensors(dtype) as copies, contextlib.ExitStack() as stack:
            tensors = {number: copy for number, (copy, _) in copies.items()}
            loader = Loader(io.BytesIO(self.pickled), self.kept, {**stand_ins, **tensors})
            target, args, kwargs = loader.load()
            values = [loader.load() for _ in self.variables]
            if has_other_threads() and not all(map(is_unchanged, self.variables, values)):
                raise CannotRepeat(OTHER_THREADS)
            for variable, value in zip(self.variables, values):
                stack.callback(variable.set, variable.get())
                variable.set(value)

            leaves = {number: leaf for number, (_, leaf) in copies.items()}
            try:
                yield CallObjects(target, args, kwargs, self.variables, leaves)
            finally:
                if uses:
                    raise CannotRepeat(uses[0])


def is_unchanged(variable: Variable, value: object) -> bool:
    """Whether another thread would find in this variable what it does now."""
    current = variable.get()
    if type(value) is not type(current):
        return False
    parts = (
        value
        if isinstance(value, tuple)
        else value.values()
        if isinstance(value, dict)
        else [value]
    )
    is_users_dict = variable.users and isinstance(value, dict)
    is_constant = not is_users_dict and all(type(part) in PRIMITIVES for part in parts)
    return value is current or (is_constant and value == current)
