"""The versions that a report ends with."""

import contextlib
import functools
import re
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from ...core.jobs import CollectEnv
from ...core.python_names import PythonNames
from ...core.script_words import PACKAGES
from ...core.verdict import COMPARED
from ..cells.cell import Cell
from ..environments.environment import Environment
from ..environments.provider import package_of
from ..environments.releases import Release
from ..errors import ReproMatrixError
from ..files import digest_of, read_json, write_json
from ..results.record import Record
from ..results.store import Store
from .pool import WorkerPool
from .scheduling import work_through
from .task import Task

RELEVANT_PACKAGES = re.compile(r"torch|triton|numpy|nvidia|cuda|nccl|mkl|optree")


@functools.lru_cache(maxsize=256)
def packages_imported_by(source: str) -> set[str]:
    modules = {name.partition(".")[0] for name in PythonNames(source).imported}
    return {canonicalize_name(PACKAGES.get(module, module)) for module in modules}


def packages_used(cell: Cell, environment: Environment) -> dict[str, str]:
    """The versions of those that the repro requires or imports, besides what every report names."""
    script = cell.bundle.script
    wanted = packages_imported_by(script.spec.text if script else cell.bundle.code) | set(
        map(package_of, cell.requirements)
    )
    installed = environment.contents["packages"]
    return {
        name: installed[name]
        for name in sorted(wanted - {"torch", "triton", "numpy"})
        if name in installed
    }


def collect_versions(
    pool: WorkerPool, store: Store, cells: Sequence[Cell], records: Sequence[Record]
) -> None:
    """Store `collect_env`, which PyTorch's issue form asks for, once for each environment."""
    ran = {
        (c.release, c.requirements): r
        for c, r in zip(cells, records, strict=True)
        if r.verdict in COMPARED
    }

    def collect(entry: tuple[tuple[Release, tuple[str, ...]], Record]) -> None:
        (release, requirements), record = entry
        environment = pool.provider.described(release, requirements)
        if (
            environment is None
            or store.versions(record)
            or not pool.provider.exists(release, requirements)
        ):
            return
        memo = (
            pool.settings.root
            / "versions"
            / f"{digest_of(environment.identity, pool.machine.description)}.json"
        )
        with contextlib.suppress(ReproMatrixError):
            if (known := read_json(memo, str)) is None:
                listed = (
                    f"{name}=={number}" for name, number in environment.contents["packages"].items()
                )
                job = CollectEnv("\n".join(filter(RELEVANT_PACKAGES.search, listed)))
                task = Task(
                    release, job, requirements, device="cuda" if pool.machine.gpus else "cpu"
                )
                write_json(memo, known := pool.perform(task).value("collect_env"))
            store.save_versions(record, known)

    work_through(list(ran.items()), collect, pool.jobs)
