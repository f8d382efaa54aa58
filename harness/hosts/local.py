"""Running cells on this machine."""

from collections.abc import Sequence

from ..cells.cell import Cell
from ..results.record import Record
from . import HostOptions
from .execution.runner import Runner


def run(runner: Runner, cells: Sequence[Cell], options: HostOptions) -> list[Record]:
    return runner.run_and_confirm(cells)
