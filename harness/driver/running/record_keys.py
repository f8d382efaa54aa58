"""The key under which a record may be reused: a digest of everything that can change the result."""

from ...core.jobs import Read
from ...core.serial import to_json
from ..cells.cell import Cell
from ..environments.environment import Environment
from ..files import digest_of, own_code
from .as_written import runs_as_written
from .cell_jobs import CellJobs
from .reads import ReadMemo
from .variables import toolchain_variables


class RecordKeys:
    def __init__(self, jobs: CellJobs) -> None:
        pool = jobs.pool
        given = jobs.options.tolerance, jobs.options.variables, pool.settings.allow_write
        self.context = digest_of(
            pool.machine.description["id"], own_code(), toolchain_variables(), given
        )
        self.reads = ReadMemo(pool.settings.root / "reads")

    def key(
        self, cell: Cell, environment: Environment | None, reads: list[Read] | None = None
    ) -> str | None:
        """`reads` are those of a run that has just been made."""
        if environment is None:
            return None
        key = digest_of(
            cell.bundle.digest,
            environment.identity,
            cell.device,
            cell.dtype,
            cell.settings,
            self.context,
        )
        if cell.variation:
            key = digest_of(key, to_json(cell.variation))
        return (
            self.reads.key(key, reads)
            if runs_as_written(cell)
            else self.reads.key_of_bundle(key, reads)
        )
