"""Running cells on this machine."""

from collections.abc import Sequence

from ..cells.cell import Cell
from ..results.record import Record
from . import HostOptions
from .execution.confirming import run_and_confirm
from .execution.runner import Runner


def run(runner: Runner, cells: Sequence[Cell], options: HostOptions) -> list[Record]:
    return run_and_confirm(runner, cells)
