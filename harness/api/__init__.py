"""The public names. They work in the caller's process, with the caller's torch."""

from ..recording.capture import capture
from .checking import assert_agrees, check
from .result import Result
from .varying import Vary
from .watching import Watch, watch

__all__ = ["Result", "Vary", "Watch", "assert_agrees", "capture", "check", "watch"]
