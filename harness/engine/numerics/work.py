"""How much a program computes."""

from __future__ import annotations

from typing import Any

from ...core.call import Args, Kwargs
from ..torch_private import DispatchMode
from .tensors import tensors_in


class TooLarge(Exception):
    pass


class Work(DispatchMode):
    """Counts the elements that operators produce.

    It stops the program at the first result beyond the limit.
    """

    def __init__(self, limit: float = float("inf")) -> None:
        super().__init__()
        self.limit = limit
        self.largest = 0
        self.total = 0

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        sizes = [] if func.is_view else [tensor.numel() for tensor in tensors_in(result)]
        self.largest = max([self.largest, *sizes])
        self.total += sum(sizes)
        if self.largest > self.limit:
            raise TooLarge
        return result
