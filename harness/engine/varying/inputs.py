"""Making the input that a Change describes."""

from __future__ import annotations

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...core.variants import IN_CONSTRUCTOR, Change, Resize
from ..bundles.codec import CONSTRUCTOR, StoredCall, is_tagged
from ..numerics.tensors import FLOATS, Converter, cast_values, is_inexact_type
from .arguments import Argument, Path, map_call, tensors_of
from .layouts import SHARED, laid_out
from .values import INTEGERS, Draw, is_ascending, new_values, resample


class NotApplicable(Exception):
    """The change has no meaning for these arguments."""


@dataclass(frozen=True)
class Inputs:
    change: Change
    calls: list[StoredCall]
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)  # New values, by name.

    @property
    def float_dtype(self) -> torch.dtype | None:
        """To which the model has to be cast too."""
        dtype = getattr(torch, self.change.dtype) if self.change.dtype else None
        return dtype if dtype in FLOATS else None


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(random.Random(repr(parts)).getrandbits(32))


def resized(tensor: torch.Tensor, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Cut, or continued with like values. Its dimensions keep their order in memory."""
    values = tensor
    for dimension, size in enumerate(shape):
        if size and not tensor.shape[dimension]:
            raise NotApplicable
        if size <= tensor.shape[dimension]:
            values = values.narrow(dimension, 0, size)
        else:
            values = values.index_select(dimension, torch.arange(size) % tensor.shape[dimension])
    has_grown = any(size > given for size, given in zip(shape, tensor.shape))
    if has_grown and tensor.dtype in INTEGERS and is_ascending(tensor):
        values = values.sort().values
    elif has_grown:
        values = resample(values, generator)
    return torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype).copy_(values)


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats become whole numbers that every integer type holds."""
    if dtype in FLOATS:
        return cast_values(tensor, dtype) if tensor.dtype in FLOATS else tensor
    if tensor.dtype in FLOATS and tensor.numel():
        largest = float(tensor.abs().max())
        tensor = (
            (tensor.double() * (100 / largest if largest else 0)).nan_to_num(0, 0, 0).round().long()
        )
    return (
        (tensor if dtype.is_signed else tensor.abs()).to(dtype)
        if tensor.dtype in INTEGERS
        else tensor
    )


def without_marks(value: Any) -> Any:
    """A mark promises the compiler something about a size, and another size could break that
    promise.
    """
    if type(value) in (list, tuple):
        return type(value)(map(without_marks, value))
    if type(value) is not dict:
        return value
    return {
        key: without_marks(item)
        for key, item in value.items()
        if not (is_tagged(value) and key == "marks")
    }


class InputMaker:
    """Makes one variant.

    Tensors that were one object, or shared a storage, still do unless the change parts them.
    """

    def __init__(self, arguments: list[Argument], change: Change, seed: int) -> None:
        self.arguments = {argument.path: argument for argument in arguments}
        self.change = change
        self.seed = seed
        self.copy = Converter("cpu", copy=True)
        self.made: dict[int, torch.Tensor] = {}
        self.latest: dict[int, torch.Tensor] = {}  # By the number of the argument.
        self.applied: set[str] = set()

    def call(self, call: StoredCall) -> StoredCall:
        return map_call(call, self.tensor)

    def tensor(self, path: Path, given: torch.Tensor) -> torch.Tensor:
        argument = self.arguments.get(path)
        if argument is None or argument.is_pinned:
            return given
        if id(given) not in self.made:
            is_shared = self.change.layout == SHARED and self.change.argument == argument.number
            self.made[id(given)] = (
                self.twin_of(argument) if is_shared else self.changed(argument, given)
            )
        self.latest[argument.number] = self.made[id(given)]
        return self.latest[argument.number]

    def twin_of(self, argument: Argument) -> torch.Tensor:
        twin = earlier_like(argument, list(self.arguments.values()))
        if twin is None:
            raise NotApplicable
        self.applied.add("layout")
        return self.latest[twin.number]

    def changed(self, argument: Argument, given: torch.Tensor) -> torch.Tensor:
        change = self.change
        generator = seeded(self.seed, change.values, change.draw, argument.number, len(self.made))
        tensor = self.with_sizes(self.copy(given), argument, generator)
        leaves_bounds = (
            argument.bounds is not None and change.dtype is not None and "int" in change.dtype
        )
        if change.dtype and not argument.is_index and not leaves_bounds:
            tensor = self.note("dtype", tensor, cast(tensor, getattr(torch, change.dtype)))
        is_meant = change.argument in (None, argument.number)
        if change.values and (is_meant or change.layout):
            self.write_values(tensor, argument, generator)
        if change.layout and change.layout != SHARED and is_meant:
            tensor = self.note("layout", tensor, laid_out(tensor, change.layout))
        return like(given, tensor)

    def note(self, part: str, old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
        if new is None or new is old:
            return old
        self.applied.add(part)
        return new

    def with_sizes(
        self, tensor: torch.Tensor, argument: Argument, generator: torch.Generator
    ) -> torch.Tensor:
        shape = list(tensor.shape)
        for resize in self.change.sizes:
            for number, dimension in resize.dimensions:
                if number == argument.number and shape[dimension : dimension + 1] == [resize.given]:
                    shape[dimension] = resize.size
        if shape != list(tensor.shape):
            tensor = resized(tensor, shape, generator)
        return self.within_sizes(tensor) if argument.is_index else tensor

    def within_sizes(self, indices: torch.Tensor) -> torch.Tensor:
        """Any dimension that they fit may be the one that they select from."""
        for resize in self.change.sizes:
            if indices.numel() and resize.size <= int(indices.abs().max()) <= resize.given:
                if resize.size == 0:
                    raise NotApplicable
                indices = indices.clamp(-resize.size, resize.size - 1)
        return indices

    def write_values(
        self, tensor: torch.Tensor, argument: Argument, generator: torch.Generator
    ) -> None:
        assert self.change.values
        own = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
        values = new_values(
            self.change.values, Draw(own, generator, self.change.scale or 1.0), argument
        )
        if values is not None:
            own.copy_(values.clone())
            self.applied.add("values")

    def require_applied(self) -> None:
        if any(
            getattr(self.change, part) and part not in self.applied
            for part in ("values", "layout", "dtype")
        ):
            raise NotApplicable


def like(given: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """On the given tensor's device, and requiring a gradient if that does."""
    if given.device != values.device:
        values = Converter(str(given.device))(values)
    return values.requires_grad_(given.requires_grad and is_inexact_type(values))


def earlier_like(argument: Argument, arguments: list[Argument]) -> Argument | None:
    """One that could be passed in its place too."""

    def form(one: Argument) -> object:
        return (
            one.given.shape,
            one.given.dtype,
            one.given.device,
            one.is_index,
            one.bounds,
            one.is_pinned,
        )

    return next(
        (other for other in arguments[: argument.number] if form(other) == form(argument)), None
    )


def random_parameters(parameters: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """Ones stay positive, since they may be variances."""
    values = {}
    for name, given in parameters.items():
        noise = torch.rand(given.shape, generator=seeded(seed, name), dtype=torch.float32) - 0.5
        values[name] = given.detach() + noise.to(given)
    return values


def with_constructor(call: StoredCall, sizes: list[Resize]) -> StoredCall:
    places = ((place, resize.size) for resize in sizes for place in resize.dimensions)
    changed = {position: size for (number, position), size in places if number == IN_CONSTRUCTOR}
    return {**call, CONSTRUCTOR: {**call.get(CONSTRUCTOR, {}), **changed}} if changed else call


def as_given_in(call: StoredCall, arguments: list[Argument]) -> list[Argument]:
    tensors = tensors_of(call)
    return [replace(one, given=tensors[one.path].detach()) for one in arguments]


def make_inputs(
    calls: list[StoredCall],
    arguments: list[Argument],
    parameters: dict[str, torch.Tensor],
    change: Change,
    seed: int,
) -> Inputs:
    """Raises NotApplicable."""
    if change.base:
        calls = make_inputs(calls, arguments, {}, Change(sizes=change.base), seed).calls
        arguments = as_given_in(calls[0], arguments)
    maker = InputMaker(arguments, change, seed)
    if change.second_call:
        again = {key: value for key, value in calls[0].items() if key != "state"}
        changed = [*calls, maker.call(again)]
    else:
        changed = [maker.call(call) for call in calls]
    maker.require_applied()
    if change.sizes:
        changed = without_marks([with_constructor(changed[0], change.sizes), *changed[1:]])
    if change.parameters and not parameters:
        raise NotApplicable
    return Inputs(change, changed, random_parameters(parameters, seed) if change.parameters else {})
