"""Expanding the axes, selecting cells, and dividing them among machines."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ...core.flags import Settings
from ..config.bundle import Bundle
from ..config.schema import Exclusion
from ..environments.releases import Release
from ..errors import InputError
from .cell import Cell, matches

CELL_LIMIT = 100_000


@dataclass(frozen=True)
class BundleAxes:
    """The axes of one bundle."""

    bundle: Bundle
    releases: Sequence[Release]
    devices: Sequence[str]
    dtypes: Sequence[str]
    flag_sets: dict[str, Settings]
    exclude: Sequence[Exclusion] = ()

    @property
    def size(self) -> int:
        return math.prod(map(len, (self.releases, self.devices, self.dtypes, self.flag_sets)))


def check_size(count: int) -> None:
    if count > CELL_LIMIT:
        raise InputError(
            f"the matrix has {count:,} cells, and the limit is {CELL_LIMIT:,}. Shorten an axis."
        )


def expand(every: Sequence[BundleAxes]) -> list[Cell]:
    check_size(sum(own.size for own in every))
    cells = []
    for own in every:
        axes = itertools.product(
            dict.fromkeys(own.releases), dict.fromkeys(own.devices), dict.fromkeys(own.dtypes)
        )
        for (release, device, dtype), (name, flag_set) in itertools.product(
            axes, own.flag_sets.items()
        ):
            of_script = own.bundle.script.requirements if own.bundle.script else ()
            cell = Cell(
                own.bundle, release, device, dtype, name, flag_set, scripts_requirements=of_script
            )
            if not any(matches(rule, cell) for rule in own.exclude):
                cells.append(cell)
    return cells


def as_native(cells: Sequence[Cell], uncastable: set[str]) -> list[Cell]:
    """A repro with nothing to cast runs once."""
    relabelled = (
        replace(cell, dtype="native") if cell.repro in uncastable else cell for cell in cells
    )
    return list({cell.id: cell for cell in relabelled}.values())


def selects(pattern: str, cell_id: str) -> bool:
    """An id, its first parts, or a glob over either."""
    pattern = pattern.rstrip("/")
    exact = cell_id == pattern or cell_id.startswith(f"{pattern}/")
    return exact or fnmatchcase(cell_id, pattern) or fnmatchcase(cell_id, f"{pattern}/*")


def shard(cells: Sequence[Cell], number: int, count: int) -> list[Cell]:
    """Shard `number` of `count`, from 1. Shards are disjoint, cover the matrix, and install few
    releases.

    They are cut by repro and release, which every machine plans alike whatever devices it has.
    """
    groups = sorted({(cell.release.order, cell.repro) for cell in cells})
    mine = set(groups[(number - 1) * len(groups) // count : number * len(groups) // count])
    return [cell for cell in cells if (cell.release.order, cell.repro) in mine]
