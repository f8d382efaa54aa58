"""Where cells run.

Each module here is a host: it defines `run`, and `--host` chooses it by name.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...core.files import modules_in
from ..cells.cell import Cell
from ..errors import InputError, suggest
from ..results.record import Record
from ..running.runner import Runner


@dataclass(frozen=True)
class HostOptions:
    name: str = "local"
    partition: str | None = None
    gpu_partition: str | None = None
    batch: int = 50  # Cells a job.
    extra: tuple[str, ...] = ()  # KEY=VALUE options for its scheduler.


# Stores a record for each cell, with new failures confirmed, and returns them in the cells' order.
Host = Callable[[Runner, Sequence[Cell], HostOptions], list[Record]]


def find_host(name: str) -> Host:
    if name not in modules_in("driver/hosts"):
        raise InputError(
            f'--host: there is no host "{name}". {suggest(name, modules_in("driver/hosts"))}'
        )
    host: Host = importlib.import_module(f"{__name__}.{name}").run
    return host
