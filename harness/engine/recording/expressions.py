"""Python source for plain values.

Each caller says how the others, such as tensors, are to be written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ...core.failures import Refusal

WRITTEN_AS_REPR = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


def scalar_source(value: object) -> str | None:
    """None for a value that is no scalar."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, float):  # NumPy's own has another repr.
        return repr(float(value))
    return repr(value) if type(value) in WRITTEN_AS_REPR else None


def sequence_source(value: Sequence[object], items: Sequence[str]) -> str:
    """`items` is the source of each item of this list or tuple."""
    joined = ", ".join(items)
    if isinstance(value, list):
        return f"[{joined}]"
    return f"({joined},)" if len(items) == 1 else f"({joined})"


def value_source(value: object, special: Callable[[object], str | None]) -> str:
    """`special` is asked first for each part.

    Raises Refusal for a part that neither it nor this function knows.
    """
    text = special(value) or scalar_source(value)
    if text is not None:
        return text
    if isinstance(value, (list, tuple)):
        return sequence_source(value, [value_source(item, special) for item in value])
    raise Refusal(f"it holds a {type(value).__name__}, which cannot be written as source")


def device_source(value: object) -> str | None:
    """Every bundle defines DEVICE."""
    return "torch.device(DEVICE)" if isinstance(value, torch.device) else None
