"""Tells whether torch.compile differs from eager by a bug or by rounding."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Result, Vary, Watch, assert_agrees, capture, check, watch

__version__ = "0.1.0"
__all__ = ["Result", "Vary", "Watch", "assert_agrees", "capture", "check", "watch"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:  # On demand, since they import torch and the driver never does.
            return getattr(importlib.import_module(".api", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
