"""Running cells on this machine."""

from collections.abc import Sequence

from ..cells.cell import Cell
from ..results.record import Record
from ..running.confirming import run_and_confirm
from ..running.runner import Runner
from . import HostOptions


def run(runner: Runner, cells: Sequence[Cell], options: HostOptions) -> list[Record]:
    return run_and_confirm(runner, cells)
