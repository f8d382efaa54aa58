"""The versions that a report ends with."""

import contextlib
import re
from collections.abc import Sequence

from ...cells.cell import Cell
from ...core.jobs import CollectEnv
from ...core.verdict import COMPARED
from ...environments.releases import Release
from ...errors import ReproMatrixError
from ...files import digest_of, read_json, write_json
from ...results.record import Record
from ...results.store import Store
from .pool import WorkerPool
from .scheduling import work_through
from .task import Task

RELEVANT_PACKAGES = re.compile(r"torch|triton|numpy|nvidia|cuda|nccl|mkl|optree")


def collect_versions(pool: WorkerPool, store: Store, cells: Sequence[Cell], records: Sequence[Record]) -> None:
    """Store `collect_env`, which PyTorch's issue form asks for, once for each environment."""
    ran = {(c.release, c.requirements): r for c, r in zip(cells, records, strict=True) if r.verdict in COMPARED}

    def collect(entry: tuple[tuple[Release, tuple[str, ...]], Record]) -> None:
        (release, requirements), record = entry
        environment = pool.provider.described(release, requirements)
        if environment is None or store.versions(record) or not pool.provider.exists(release, requirements):
            return
        memo = pool.settings.root / "versions" / f"{digest_of(environment.identity, pool.machine.description)}.json"
        with contextlib.suppress(ReproMatrixError):
            if (known := read_json(memo, str)) is None:
                listed = (f"{name}=={number}" for name, number in environment.contents["packages"].items())
                job = CollectEnv("\n".join(filter(RELEVANT_PACKAGES.search, listed)))
                task = Task(release, job, requirements, device="cuda" if pool.machine.gpus else "cpu")
                write_json(memo, known := pool.perform(task).value("collect_env"))
            store.save_versions(record, known)

    work_through(list(ran.items()), collect, pool.jobs)
