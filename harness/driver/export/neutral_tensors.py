"""A bundle with seeded tensors in place of the user's, wherever the same result shows with them."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.jobs import Manner, Spelled, SpellTensors
from ..cells.cell import Cell
from ..config.bundle import load_bundle
from ..errors import InputError
from ..results.record import Record
from ..running.measuring import Measurer
from .check import Check
from .draft import OWN_NAMES, device_expression
from .model_source import global_names
from .stripped_bundle import Stripped, is_same_result, stripped_bundle

REAL_VALUES = "real values of your tensors"


@dataclass(frozen=True)
class Respelled:
    """The bundle with the tensors that a script would make."""

    cell: Cell
    spelled: Spelled
    saved: Path | None
    takes_dtype: bool

    def verified_record(self, measurer: Measurer, original: Record) -> Record | None:
        is_unchanged = self.spelled.exact and not self.spelled.sums
        record = original if is_unchanged else measurer.experiment(self.cell)[0]
        return record if is_same_result(record, original) else None


def respell(
    measurer: Measurer, cell: Cell, manner: Manner, check: Check | None = None, sums: bool = False
) -> Respelled:
    """Raises InputError where its tensors cannot be written in that manner."""
    takes_dtype = check is not None and check.needs_float64
    job = SpellTensors(
        measurer.jobs.program(cell),
        manner,
        calls=check.calls if check else None,
        sums=sums,
        device=device_expression(cell),
        dtype="dtype" if takes_dtype else None,
        reserved=sorted(OWN_NAMES | global_names(cell.bundle.code)),
    )
    outcome = measurer.jobs.perform(cell, job)
    spelled = outcome.value("writing its tensors")
    bundle = replace(
        load_bundle(outcome.folder / "respelled", name=cell.repro), meta=cell.bundle.meta
    )
    saved = outcome.folder / "saved.pt" if spelled.saved else None
    return Respelled(replace(cell, bundle=bundle), spelled, saved, takes_dtype)


def shareable_bundle(measurer: Measurer, cell: Cell, record: Record | None) -> Stripped:
    """Without a record, nothing shows whether other tensors would do, so the real ones stay."""
    stripped = stripped_bundle(measurer, cell, record)
    manners: tuple[Manner, ...] = ("seeded", "file")
    for manner in manners if stripped.record else ():
        assert stripped.record
        with contextlib.suppress(InputError):
            tried = respell(measurer, stripped.cell, manner)
            if verified := tried.verified_record(measurer, stripped.record):
                real = (REAL_VALUES,) if tried.spelled.holds_real_values else ()
                return Stripped(tried.cell, verified, (*stripped.still_holds, *real))
    return replace(stripped, still_holds=(*stripped.still_holds, REAL_VALUES))
