"""Tells whether torch.compile differs from eager by a bug or by rounding."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.checking import assert_agrees, check
    from .api.result import Result
    from .api.varying import Vary
    from .api.watching import Watch, watch
    from .engine.recording.capture import capture

__version__ = "0.1.0"
__all__ = ["Result", "Vary", "Watch", "assert_agrees", "capture", "check", "watch"]

if not TYPE_CHECKING:
    _MODULES = {
        "Result": ".api.result",
        "Vary": ".api.varying",
        "Watch": ".api.watching",
        "assert_agrees": ".api.checking",
        "capture": ".engine.recording.capture",
        "check": ".api.checking",
        "watch": ".api.watching",
    }

    def __getattr__(name: str) -> object:
        if name in __all__:  # On demand, since they import torch and the driver never does.
            return getattr(importlib.import_module(_MODULES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
