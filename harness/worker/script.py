"""A watched script, in an interpreter that has not imported torch yet."""

from ..watching.process import run_again as main

__all__ = ["main"]
