"""Eager's results on two releases, compared element by element against the first one's rounding."""

from ...core.evidence import Evidence
from ...core.jobs import EAGER_RESULTS, CompareEagerResults, SaveEagerResults
from ..cells.cell import Cell
from ..results.record import Record
from ..running.cell_jobs import CellJobs
from ..running.scratch import remove_folder
from ..running.task import evidence_of


def compare_elements(
    jobs: CellJobs, cells: dict[str, Cell], before: Record, after: Record
) -> Evidence | None:
    """None for a repro that has no bundle to run."""
    first, second = cells[before.id], cells[after.id]
    if first.bundle.is_script_only:
        return None
    saved = jobs.perform(second, SaveEagerResults(jobs.program(second)))
    job = CompareEagerResults(jobs.program(first), str(saved.folder / EAGER_RESULTS))
    compared = jobs.perform(first, job)
    remove_folder(saved.folder)
    remove_folder(compared.folder)
    return evidence_of(compared)
