"""The operations between one compared tensor and those before it, as a case."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from ...core.evidence import Failure
from ...core.failures import Refusal, describe_error
from .. import torch_private
from ..numerics.envelope import finite_rms
from ..numerics.observe import Key, Observation, Values
from ..numerics.precision import Precision, working_precision
from ..numerics.rules import classify
from ..numerics.rules.undefined import Allocation
from ..numerics.tensors import WIDEST, dense, dtype_name, tensors_in
from ..sides.case import Case
from ..sides.sampler import Sampler
from ..torch_private import DispatchMode
from .tape import Operation, StorageContents, Window, fill_new_memory

RESULT: Key = (0, "out")


def history_of(contents: StorageContents) -> tuple[list[Operation], list[StorageContents]]:
    """Returns the operations that lead to these contents, in order, and what they start from."""
    operations: set[Operation] = set()
    starts: dict[StorageContents, None] = {}
    waiting = [contents]
    while waiting:
        one = waiting.pop()
        if one.operation is None:
            starts[one] = None
        elif one.operation not in operations:
            operations.add(one.operation)
            waiting += one.operation.reads
    return sorted(operations, key=lambda operation: operation.number), list(starts)


def windows_of(operation: Operation) -> list[Window]:
    leaves = torch_private.tree_leaves((operation.args, operation.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, Window)]


def as_tensor(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


class SegmentRun:
    """One run of a segment's operations."""

    def __init__(self, tensors: dict[StorageContents, torch.Tensor]) -> None:
        self.tensors = tensors  # For each of the contents so far, a tensor on its storage.

    def tensor(self, value: object) -> object:
        if not isinstance(value, Window):
            return value
        return self.tensors[value.contents].as_strided(value.shape, value.strides, value.offset)

    def perform(self, operation: Operation) -> None:
        args, kwargs = torch_private.tree_map(self.tensor, (operation.args, operation.kwargs))
        result = operation.func(*args, **kwargs)
        if isinstance(classify(operation.func).rule, Allocation):
            fill_new_memory(result)

        for old, new in operation.writes:
            if contents := new():
                self.tensors[contents] = self.tensors[old]
        for tensor, made in zip(tensors_in(result), operation.results):
            if made and (contents := made[0]()):
                self.tensors[contents] = with_strides(tensor, made[1])


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """A replay may lay a result out in another way, and later operations read it by its strides."""
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@dataclass(eq=False)
class Segment(Case):
    result: Window
    operations: list[Operation]
    starts: list[StorageContents]

    @functools.cached_property
    def windows(self) -> list[Window]:
        read = [window for operation in self.operations for window in windows_of(operation)]
        return [*read, self.result]

    def starting_tensors(self, wide: bool) -> dict[StorageContents, torch.Tensor]:
        written = {old for operation in self.operations for old, _ in operation.writes}
        tensors = {}
        for window in self.windows:
            storage = window.contents.storage
            if storage is None or window.contents in tensors:
                continue
            dtype = WIDEST.get(window.dtype, window.dtype) if wide else window.dtype
            is_written = window.contents in written
            tensors[window.contents] = as_tensor(storage, window.dtype).to(dtype, copy=is_written)
        return tensors

    def observe(
        self, wanted: Collection[Key] | None, mode: DispatchMode | None = None, wide: bool = False
    ) -> Observation:
        if not all(operation.can_be_replayed for operation in self.operations):
            raise Refusal("it uses sparse, nested or quantised tensors, or a tensor subclass")
        run = SegmentRun(self.starting_tensors(wide))
        with torch.no_grad(), mode or contextlib.nullcontext():
            for operation in self.operations:
                run.perform(operation)
            result: Any = run.tensor(self.result)
        return self.observation_of(result)

    def observation_of(self, result: torch.Tensor) -> Observation:
        return Observation(
            values={RESULT: dense(result)},
            roles={RESULT: "output"},
            dtypes={dtype_name(window.dtype) for window in self.windows},
            devices={result.device.type},
        )

    def observe_first(self) -> Observation:
        seen = self.observe(None)
        starts = self.starting_tensors(wide=False).values()
        seen.scale = max(map(finite_rms, starts), default=0.0)
        seen.size = sum(tensor.nbytes for tensor in starts)
        return seen

    def initial(self, wanted: Collection[Key]) -> Values:
        return {}

    def autocasts(self) -> list[torch.dtype]:
        return []

    def measure_precision(self) -> Precision:
        return working_precision(min(self.first.devices))

    def describe_failure(self, error: BaseException) -> Failure:
        return describe_error(error)

    def in_float64(self) -> Segment:
        raise NotImplementedError("The other run's result cannot be had in float64.")

    def sample(self, seed: int) -> Observation:
        return self.plain()  # What was drawn is among the values that it starts from.

    def sampler(self) -> Sampler:
        raise NotImplementedError("A segment draws no random numbers.")
