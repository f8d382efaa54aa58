"""A watched script, in an interpreter that has not imported torch yet."""

from ..scripts.process import run_again as main

__all__ = ["main"]
