"""Several calls as one, so that whatever a program remembers from the first is there for the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import torch_private
from ..subjects.codec import StoredCall

Call = tuple[Sequence[Any], dict[str, Any]]


def kept(result: object) -> object:
    """A CUDA graph writes over its earlier results by design, so on a GPU they are copied."""

    def copy_on_gpu(value: object) -> object:
        return value.clone() if isinstance(value, torch.Tensor) and value.is_cuda else value

    return torch_private.tree_map(copy_on_gpu, result) if torch.cuda.is_initialized() else result


class Repeated:
    def __init__(self, program: Callable[..., object]) -> None:
        self.program = program

    def __call__(self, *calls: Call) -> list[object]:
        return [kept(self.program(*args, **kwargs)) for args, kwargs in calls]


def as_one_call(program: Any, calls: list[StoredCall]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    if len(calls) == 1:
        return program, calls[0]["args"], calls[0]["kwargs"]
    return Repeated(program), [(call["args"], call["kwargs"]) for call in calls], {}
