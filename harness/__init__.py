"""Tells whether torch.compile differs from eager by a bug or by rounding. The only public name is `capture`."""

from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "capture":  # On demand, since it imports torch and the driver never does.
        from .recording.capture import capture

        return capture
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
