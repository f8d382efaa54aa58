"""Which repros the dtype axis cannot reach."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...core.jobs import Inspect, Inspection
from ..cells.cell import Cell
from ..config.bundle import Bundle
from ..errors import ReproMatrixError
from ..files import cache_folder, read_json, write_json
from .cell_jobs import CellJobs


def inspection_memo(bundle: Bundle) -> Path:
    return cache_folder() / "inspected" / f"{bundle.digest}.json"


def uncastable(jobs: CellJobs, cells: Sequence[Cell], ask: bool = True) -> set[str]:
    """The repros that have no floating input, parameter or buffer. Only a worker can be sure."""
    doubtful: dict[str, Cell] = {
        cell.repro: cell for cell in reversed(cells) if cell.dtype != "native"
    }

    def lacks_floats(cell: Cell) -> bool:
        if cell.bundle.is_script_only or cell.bundle.stores_floats():
            return cell.bundle.is_script_only
        known = read_json(inspection_memo(cell.bundle), Inspection)
        if known is None and ask and jobs.pool.machine.compiler:
            jobs.pool.provider.approve(cell.release, cell.requirements, cell.repro)
            with contextlib.suppress(ReproMatrixError):  # The cells themselves will report it.
                native = replace(cell, device="cpu", dtype="native")
                task = jobs.task(native, Inspect(jobs.program(native)))
                write_json(
                    inspection_memo(cell.bundle), known := jobs.pool.perform(task).value(cell.repro)
                )
        return known is not None and not known.castable

    return {name for name, cell in doubtful.items() if lacks_floats(cell)}
