"""How each tensor was computed from those that have been compared already.

The tape follows storages, so views need no entry. A storage is either *settled*, which means that
both runs hold the same values in it, or it has the operation that last wrote to it. The operations
behind a tensor therefore end at settled values, and make a small program that can be replayed.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.whole_runs import Origin
from .. import torch_private
from ..numerics.precision import Precision
from ..numerics.replay import foreach_parts
from ..numerics.rules import classify
from ..numerics.rules.base import Kind, OperatorCall
from ..numerics.tensors import is_plain, tensors_in


@dataclass(eq=False)
class StorageContents:
    """What one storage holds between two writes."""

    operation: Operation | None = None  # None: it is settled, or was drawn at random.
    storage: torch.UntypedStorage | None = None  # Only where there is no operation.
    is_other_draw: bool = False  # The other run has drawn other numbers for it.
    origin: Origin | None = None  # Of a draw.


@dataclass(frozen=True, eq=False)
class Window:
    """One tensor, as a window on the contents of a storage."""

    contents: StorageContents
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor, contents: StorageContents) -> Window:
        offset = int(tensor.storage_offset())
        return cls(contents, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


@dataclass(eq=False)
class Operation:
    number: int
    func: Any
    args: Args  # With a Window in place of each tensor.
    kwargs: Kwargs
    origin: Origin
    is_exact: bool
    can_be_replayed: bool
    reads: list[StorageContents]
    # Weak, so that an operation and its results do not keep each other alive.
    writes: list[tuple[StorageContents, weakref.ref[StorageContents]]] = field(default_factory=list)
    # For each tensor that it returns: its new contents, or None where it is an operand's view.
    results: list[tuple[weakref.ref[StorageContents], tuple[int, ...]] | None] = field(
        default_factory=list
    )


def is_windowed(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_conj() and not tensor.is_neg()


class Tape(torch_private.DispatchMode):
    def __init__(
        self,
        keeps_values: bool,
        is_followed: Callable[[], bool],
        origin: Callable[[], Origin],
        draw: Callable[[OperatorCall, Callable[[], Any]], tuple[Any, bool | None]],
    ) -> None:
        """`draw` runs a random operator, and says whether the other run has drawn other numbers.

        It says None where nothing was drawn after all.
        """
        super().__init__()
        self.keeps_values = keeps_values
        self.is_followed = is_followed
        self.origin = origin
        self.draw = draw
        self.numbers = itertools.count()
        self.computed: weakref.WeakKeyDictionary[Any, StorageContents] = weakref.WeakKeyDictionary()
        # By the id of the storage, for as long as some operation has read them.
        self.settled: weakref.WeakValueDictionary[int, StorageContents] = (
            weakref.WeakValueDictionary()
        )
        self.draws: weakref.WeakKeyDictionary[Any, tuple[bool, Origin]] = (
            weakref.WeakKeyDictionary()
        )

    def is_settled(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage not in self.computed and storage not in self.draws

    def contents_of(self, tensor: torch.Tensor) -> StorageContents:
        storage = tensor.untyped_storage()
        if computed := self.computed.get(storage):
            return computed
        key = torch_private.storage_id(tensor)
        contents = self.settled.get(key)
        if contents is None:
            is_other_draw, origin = self.draws.get(storage, (False, None))
            contents = StorageContents(
                None, storage if self.keeps_values else None, is_other_draw, origin
            )
            if self.keeps_values:
                self.settled[key] = contents
        return contents

    def before_write(self, tensor: torch.Tensor) -> None:
        """An operation that has read the old values keeps a copy of them."""
        contents = self.settled.pop(torch_private.storage_id(tensor), None)
        if contents is not None and contents.storage is not None:
            contents.storage = contents.storage.clone()

    def settle(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.computed.pop(storage, None)
        if self.draws.pop(storage, None):
            self.before_write(tensor)

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func.is_view or not self.is_followed():
            return func(*args, **kwargs)
        operator = classify(func)
        if parts := foreach_parts(operator, args):
            results = [self.dispatch(func, part, kwargs) for part in parts]
            return None if results[0] is None else [result[0] for result in results]

        call = OperatorCall(operator, args, kwargs, Precision())
        written = list(filter(is_plain, call.mutated))
        operation = self.operation_of(call, args, kwargs)
        for tensor in written:
            self.before_write(tensor)

        is_other_draw = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            result, is_other_draw = self.draw(call, lambda: func(*args, **kwargs))
        else:
            result = func(*args, **kwargs)
        if call.kind is Kind.EMPTY and not written:
            fill_new_memory(result)

        if is_other_draw is None:
            self.note_results(operation, call, written, result)
        else:
            self.note_draw([*written, *tensors_in(result)], is_other_draw, operation.origin)
        return result

    def operation_of(self, call: OperatorCall, args: Args, kwargs: Kwargs) -> Operation:
        reads = []

        def window(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value
            if not is_plain(value):
                return None
            reads.append(self.contents_of(value))
            return Window.of(value, reads[-1])

        args, kwargs = torch_private.tree_map(window, (list(args), kwargs))
        is_exact = call.kind in (Kind.EXACT, Kind.EMPTY)
        can_be_replayed = all(map(is_windowed, call.tensors))
        number = next(self.numbers)
        return Operation(
            number, call.op.func, args, kwargs, self.origin(), is_exact, can_be_replayed, reads
        )

    def note_results(
        self, operation: Operation, call: OperatorCall, written: list[torch.Tensor], result: object
    ) -> None:
        plain = list(filter(is_plain, call.tensors))
        before = dict(zip(map(torch_private.storage_id, plain), operation.reads))
        if not self.keeps_values:  # Only whether a storage is settled matters, then.
            operation.args, operation.kwargs, operation.reads = [], {}, []

        for key, tensor in {torch_private.storage_id(one): one for one in written}.items():
            contents = self.computed[tensor.untyped_storage()] = StorageContents(operation)
            if self.keeps_values and key in before:
                operation.writes.append((before[key], weakref.ref(contents)))

        for tensor in tensors_in(result):
            if not is_plain(tensor) or torch_private.storage_id(tensor) in before:
                operation.results.append(None)
                continue
            contents = self.computed[tensor.untyped_storage()] = StorageContents(operation)
            operation.results.append((weakref.ref(contents), tensor.stride()))

    def note_draw(self, tensors: list[torch.Tensor], is_other_draw: bool, origin: Origin) -> None:
        for tensor in filter(is_plain, tensors):
            storage = tensor.untyped_storage()
            was_other_draw = self.draws.get(storage, (False, None))[0]  # In another part of it.
            self.computed.pop(storage, None)
            self.draws[storage] = (is_other_draw or was_other_draw, origin)


def fill_new_memory(result: object) -> None:
    """Otherwise the two runs would differ in what neither has written."""
    for tensor in filter(is_plain, tensors_in(result)):
        tensor.zero_()
