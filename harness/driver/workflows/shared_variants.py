"""The bundles in results/<repro>/variants/, which hold nothing of the user's that their failure
does not need.

A variant is drawn from the given input and has the real weights. So the bundle is first stripped
and given seeded tensors, and the same change is then made to that.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...core.variants import FailingVariant
from ..cells.cell import Cell
from ..config.bundle import load_bundle
from ..errors import ReproMatrixError
from ..export.exporter import warning_about
from ..export.neutral_tensors import respell
from ..export.stripped_bundle import Stripped, stripped_bundle
from ..results.record import Record
from ..running.runner import Runner
from ..running.scheduling import work_through
from ..running.variants import private_place
from .diagnosis import replace_bundle


def unshared_variants(runner: Runner, record: Record) -> list[FailingVariant]:
    """Those of a stored record have been tried before."""
    variants = record.evidence.variants
    if variants is None or record.machine["id"] != runner.machine["id"]:
        return []
    home = runner.store.of(record.repro)
    return [one for one in variants.failing if one.bundle and not (home / one.bundle).is_dir()]


def without_private_values(runner: Runner, cell: Cell) -> Stripped:
    stripped = stripped_bundle(runner.measurer, replace(cell, variation=None), None)
    return replace(stripped, cell=respell(runner.measurer, stripped.cell, "seeded").cell)


def share_variants_of(runner: Runner, cell: Cell, wanted: list[FailingVariant]) -> None:
    assert cell.variation
    neutral = without_private_values(runner, cell)
    variation = replace(
        cell.variation, explores=False, trials=0, changes=[one.recipe for one in wanted]
    )
    found = runner.measurer.measure(replace(neutral.cell, variation=variation))[0].evidence.variants
    again = {repr(one.recipe): one for one in found.failing} if found else {}
    for variant in wanted:
        twin = again.get(repr(variant.recipe))
        if twin is None or twin.verdict != variant.verdict or twin.bundle is None:
            continue
        bundle = load_bundle(
            private_place(runner.store.folder, cell.repro, twin.bundle), name=cell.repro
        )
        target = runner.store.of(cell.repro) / str(variant.bundle)
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_bundle(replace(cell, bundle=bundle), target)
        runner.store.own.claim(target)
        if warning := warning_about(neutral.still_holds, str(target)):
            runner.console.note(warning)


def share_variants(runner: Runner, cells: Sequence[Cell], records: Sequence[Record]) -> None:
    """One whose failure needs the user's own values stays in the cache alone."""

    def share(pair: tuple[Cell, Record]) -> None:
        cell, record = pair
        try:
            share_variants_of(runner, cell, unshared_variants(runner, record))
        except ReproMatrixError as error:
            runner.console.note(
                f"{cell.repro}: no variant could be written without your own values: {error}"
            )

    pairs = zip(cells, records, strict=True)
    work_through(
        [pair for pair in pairs if unshared_variants(runner, pair[1])], share, runner.pool.jobs
    )
