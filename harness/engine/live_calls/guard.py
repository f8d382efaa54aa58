"""Guard bytes around a hand-written candidate's tensors, which show a write beyond one and keep it
from the heap.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...core.call import Args, Kwargs
from ...core.words import count
from .. import torch_private
from ..numerics.tensors import HALVES, dtype_name, is_plain, is_subclass_instance, replace_data
from ..numerics.unwritten import fill_as_unwritten
from ..numerics.walk import Slot, tensor_slots
from ..torch_private import DispatchMode

BYTES_BEFORE = 1 << 12  # A multiple of every alignment that an allocator promises.
BYTES_AFTER = 1 << 16  # A block of 16,384 float32 values.
GUARD_BYTE = 0xFF  # NaN in every floating type, so reading it shows too.
LEAVE_UNWRITTEN = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
ALLOCATE = {
    *LEAVE_UNWRITTEN,
    "zeros",
    "zeros_like",
    "new_zeros",
    "ones",
    "ones_like",
    "new_ones",
    "full",
    "full_like",
    "new_full",
    "clone",
    "_to_copy",
}


class NeedsCompiler(BaseException):
    """Under a guard, dynamo would run eager in place of compiling.

    No handler of the program's catches this.
    """


class ThreadGuard(threading.local):
    is_on = False


guarding = ThreadGuard()


@dataclass(frozen=True)
class GuardedMemory:
    whole: torch.Tensor  # Bytes, with both guards.
    name: str
    element_size: int
    is_unused: Callable[[], bool]

    def overrun(self) -> str | None:
        guards = {
            "past the end": self.whole[-BYTES_AFTER:],
            "before the start": self.whole[:BYTES_BEFORE],
        }
        for side, guard in guards.items():
            if int(guard.min()) != GUARD_BYTE:
                written = (guard != GUARD_BYTE).view(-1, self.element_size).any(1)
                return f"writes {count(int(written.sum()), 'element')} {side} of {self.name}"
        return None


def can_be_guarded(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not is_plain(value) or is_subclass_instance(value):
        return False
    return value.numel() > 0 and not value.is_conj() and not value.is_neg()


def on_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Guard(DispatchMode):
    """It also notes sums that torch's operators keep in a 16-bit type."""

    def __init__(self) -> None:
        super().__init__()
        self.memories: list[GuardedMemory] = []
        self.earlier_overrun: str | None = None  # In memory that has been freed.
        self.has_failed_operator = False
        self.terms = torch.utils.weak.WeakTensorKeyDictionary()
        self.narrow_sums: dict[str, int] = {}

    def guarded_copy(self, tensor: torch.Tensor, name: str) -> torch.UntypedStorage:
        """Makes a guarded copy of the tensor's whole storage."""
        self.free_unused()
        size = BYTES_BEFORE + tensor.untyped_storage().nbytes() + BYTES_AFTER
        whole = torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=tensor.device)
        storage: torch.UntypedStorage = whole.untyped_storage()[BYTES_BEFORE : size - BYTES_AFTER]
        self.memories.append(
            GuardedMemory(whole, name, tensor.element_size(), torch_private.is_unused(storage))
        )
        storage.copy_(tensor.untyped_storage())
        return storage

    def free_unused(self) -> None:
        in_use = []
        for memory in self.memories:
            if memory.is_unused():
                self.earlier_overrun = self.earlier_overrun or memory.overrun()
            else:
                in_use.append(memory)
        self.memories = in_use

    def move_inputs(self, slots: list[Slot]) -> None:
        inputs = [slot for slot in tensor_slots(slots) if slot.path.startswith(("args", "kwargs"))]
        by_storage: dict[int, dict[int, Slot]] = {}
        for slot in (slot for slot in inputs if can_be_guarded(slot.value)):
            by_storage.setdefault(torch_private.storage_id(slot.value), {})[id(slot.value)] = slot
        for sharing in by_storage.values():
            first = next(iter(sharing.values()))
            storage = self.guarded_copy(first.value, first.path)
            for slot in sharing.values():
                replace_data(slot.value, on_storage(slot.value.detach(), storage))

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.has_failed_operator = func.namespace == "aten"
            raise
        name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
        if name in ("add", "add_") and result.dtype in HALVES:
            self.note_sum(result, args[:2])
        if name not in ALLOCATE or "out" in kwargs or not can_be_guarded(result):
            return result
        if name in LEAVE_UNWRITTEN:
            fill_as_unwritten(result)
        described = (
            f"a {dtype_name(result.dtype)} tensor of shape {list(result.shape)} that it allocated"
        )
        return on_storage(result, self.guarded_copy(result, described))

    def note_sum(self, result: torch.Tensor, operands: Args) -> None:
        terms = sum(
            self.terms.get(one, 1) if isinstance(one, torch.Tensor) else 1 for one in operands
        )
        self.terms[result] = terms
        dtype = dtype_name(result.dtype)
        self.narrow_sums[dtype] = max(self.narrow_sums.get(dtype, 0), terms)

    def overrun(self) -> str | None:
        """The first, as what the candidate does."""
        return self.earlier_overrun or next(
            filter(None, (memory.overrun() for memory in self.memories)), None
        )
