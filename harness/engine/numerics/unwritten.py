"""The pattern that a hand-written candidate finds in memory which it has allocated and not yet
written.
"""

from __future__ import annotations

import torch

from .tensors import INTEGER_OF_SIZE

# As the bits of a NaN that no arithmetic makes.
FLOAT_PATTERNS = {
    torch.float16: 0x7E5A,
    torch.bfloat16: 0x7FDA,
    torch.float32: 0x7FDA5A5A,
    torch.float64: 0x7FFA5A5A5A5A5A5A,
}
OTHER_BYTE = 0x5A


def pattern_of(dtype: torch.dtype) -> int:
    if dtype == torch.bool:
        return 1
    return FLOAT_PATTERNS.get(dtype, int.from_bytes(bytes([OTHER_BYTE]) * dtype.itemsize, "little"))


def fill_as_unwritten(tensor: torch.Tensor) -> None:
    if not tensor.is_complex():
        tensor.view(INTEGER_OF_SIZE[tensor.element_size()]).fill_(pattern_of(tensor.dtype))


def is_unwritten(tensor: torch.Tensor) -> torch.Tensor:
    """Answers for each element.

    In a type of one byte the pattern is too likely a result to tell.
    """
    if tensor.is_complex() or tensor.element_size() == 1:
        return torch.zeros_like(tensor, dtype=torch.bool)
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()]) == pattern_of(tensor.dtype)
