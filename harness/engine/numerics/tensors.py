"""Copies, casts and digests that keep strides, offsets and shared storage."""

from __future__ import annotations

import ctypes
import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from .. import torch_private

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALVES = FLOATS[:2]
WIDEST = {**dict.fromkeys(FLOATS[:3], torch.float64), torch.complex64: torch.complex128}
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a strided window on one storage."""
    exotic = (
        tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
        or hasattr(tensor, "__tensor_flatten__")
    )
    return tensor.layout == torch.strided and not exotic


def is_subclass_instance(tensor: torch.Tensor) -> bool:
    """Whether its class is not torch's own, and so may change what operators do."""
    return type(tensor).__module__.partition(".")[0] != "torch"


def subclass_fields(tensor: torch.Tensor) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(tensor).items()
        if not torch_private.is_compiler_bookkeeping(name)
    }


def is_inexact_type(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (list, tuple)):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]


def substitute(value: object, replacements: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return (
            type(value)(substitute(item, replacements) for item in value)
            if tensors_in(value)
            else value
        )
    if isinstance(value, dict):
        return {key: substitute(item, replacements) for key, item in value.items()}
    return replacements.get(id(value), value) if isinstance(value, torch.Tensor) else value


def is_castable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in FLOATS or tensor.dtype in COMPLEX_OF.values()


def cast_values(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast without making infinities: a mask of `finfo.min` stays the lowest finite value."""
    cast = values.to(dtype)
    if cast is values or not values.is_floating_point() or not values.numel():
        return cast
    old = torch.finfo(values.dtype)
    new = torch.finfo(dtype)
    limit = min(old.max, new.max)
    low, high = torch.aminmax(values)
    if not (-limit < low.item() and high.item() < limit):
        finite = values.isfinite()
        cast[finite & (values <= -limit)] = new.min
        cast[finite & (values >= limit)] = new.max
    return cast


class Converter:
    """Converts whole storages, once each, so that tensors sharing one still share it afterwards."""

    def __init__(self, device: str, dtype: torch.dtype | None = None, copy: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.copy = copy
        self.storages: dict[tuple[int, torch.dtype | None], torch.UntypedStorage] = {}

    def target_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        if self.dtype is None or not is_castable(tensor):
            return tensor.dtype
        return COMPLEX_OF.get(self.dtype, tensor.dtype) if tensor.is_complex() else self.dtype

    def changes(self, tensor: torch.Tensor) -> bool:
        return bool(self.target_dtype(tensor) != tensor.dtype or tensor.device.type != self.device)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a detached tensor with the same geometry."""
        dtype = self.target_dtype(tensor)
        if not is_plain(tensor):
            moved = tensor.detach().to(self.device, copy=self.copy)
            return moved if dtype == tensor.dtype else moved.to(dtype)
        key = (torch_private.storage_id(tensor), None if dtype == tensor.dtype else tensor.dtype)
        if key not in self.storages:
            whole = torch.empty(0, dtype=key[1] or torch.uint8, device=tensor.device).set_(
                tensor.untyped_storage()
            )
            whole = (
                cast_values(whole, dtype).to(self.device)
                if key[1]
                else whole.to(self.device, copy=self.copy)
            )
            self.storages[key] = whole.untyped_storage()
        result = torch.empty(0, dtype=dtype, device=self.device)
        result.set_(self.storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        return result.conj() if tensor.is_conj() else result


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Change what a tensor holds but not its identity, so that ties, closures and optimizers
    follow.
    """
    if torch_private.is_view(tensor) and not tensor.requires_grad:
        # `.data =` would leave it a view of the old base.
        torch.utils.swap_tensors(tensor, data.detach())
    else:
        tensor.data = data


def convert_in_place(
    tensors: Iterable[torch.Tensor], device: str, dtype: torch.dtype | None
) -> None:
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(torch_private.storage_id(tensor) if is_plain(tensor) else id(tensor), {})[
            id(tensor)
        ] = tensor
    # One storage at a time, so that the old one is freed before the next.
    for group in groups.values():
        converter = Converter(device, dtype)
        for tensor, data in [
            (tensor, converter(tensor)) for tensor in group.values() if converter.changes(tensor)
        ]:
            replace_data(tensor, data)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values as an ordinary CPU tensor, which may share its memory."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.cpu().resolve_conj().resolve_neg()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    values = dense(tensor).contiguous()
    buffer: Any = (ctypes.c_char * (values.numel() * values.element_size())).from_address(
        values.data_ptr()
    )
    buffer.owner = values
    return memoryview(buffer)


def checksum(tensor: torch.Tensor) -> tuple[object, ...]:
    """A quick sign of whether a tensor was changed."""
    values = dense(tensor)
    return values.dtype, tuple(values.shape), zlib.crc32(raw_bytes(values))


def digest(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(raw_bytes(tensor)).hexdigest()}"


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def bitwise_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Equal bit for bit, except that one NaN is as good as another."""
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    left = dense(left)
    right = dense(right)
    if torch.equal(as_bits(left), as_bits(right)):
        return True
    if not is_castable(left) or not left.sum().isnan():
        return False
    if left.is_complex():
        left = torch.view_as_real(left)
        right = torch.view_as_real(right)
    return bool(((as_bits(left) == as_bits(right)) | (left.isnan() & right.isnan())).all())


def overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether writing to one of two tensors on the same storage changes the other."""

    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    (a, b) = extent(left)
    (c, d) = extent(right)
    if b <= c or d <= a:
        return False
    size = left.element_size()
    if a == c or size != right.element_size() or (left.is_contiguous() and right.is_contiguous()):
        return True
    start = min(a, c)
    used = torch.zeros((max(b, d) - start) // size, dtype=torch.bool)
    used.as_strided(left.shape, left.stride(), (a - start) // size).fill_(True)
    return bool(used.as_strided(right.shape, right.stride(), (c - start) // size).any())
