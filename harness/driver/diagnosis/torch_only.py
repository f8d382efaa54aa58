"""A failure that needs other packages, or a whole script, as a bundle of its operators that needs
only torch.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...core.flags import AOT_INDUCTOR, is_hand_written
from ...core.verdict import FAILING
from ..cells.cell import Cell
from ..errors import ReproMatrixError
from ..results.record import Record
from ..running.as_written import runs_as_written
from ..running.runner import Runner
from .reductions import Reduction, Trace, materialise, trace


def needs_more_than_torch(cell: Cell, record: Record) -> bool:
    if record.verdict not in FAILING or is_hand_written(cell.settings):
        return False
    return record.evidence.is_of_script or bool(cell.bundle.meta.requirements)


def traces_of_bundle(
    runner: Runner, cell: Cell, record: Record
) -> Iterator[tuple[Trace, Reduction]]:
    faults = record.evidence.faults
    traced = trace(runner.jobs, cell, faults[0].call if faults else None)
    yield traced, traced.whole(cell.settings)


def traces_of_script(
    runner: Runner, cell: Cell, record: Record
) -> Iterator[tuple[Trace, Reduction]]:
    """The script is run once more, as far as its first graph that fails."""
    script = record.evidence.script
    found = runner.jobs.as_written(cell).failing_trace(
        draws_as_eager=script is not None and script.fallback_random
    )
    if found is None:
        return
    failing, values = found
    traced = Trace(failing.call, values)
    yield traced, traced.whole(failing.settings)
    if failing.is_packaged:
        yield traced, traced.whole({**failing.settings, "candidate": AOT_INDUCTOR})


def as_operators(runner: Runner, cell: Cell, record: Record) -> tuple[Cell, Record] | None:
    """None where the failure does not show in them,
    as when it is dynamo's or lies between calls.
    """
    routes = [] if record.evidence.is_of_script else [traces_of_bundle]
    routes += [traces_of_script] if runs_as_written(cell) else []
    for route in routes:
        with contextlib.suppress(ReproMatrixError):
            for traced, whole in route(runner, cell, record):
                made = materialise(runner.jobs, cell, traced, whole)
                seen = runner.measurer.experiment(made)[0]
                if seen.verdict == record.verdict:
                    bundle = replace(made.bundle, origin=cell.bundle.origin or cell.bundle)
                    return replace(made, bundle=bundle, flags=cell.flags), seen
    return None


def with_torch_only(runner: Runner, cell: Cell, record: Record) -> tuple[Cell, Record]:
    """The cell and its record as they are, if they need only torch already or cannot do without
    more.
    """
    if not needs_more_than_torch(cell, record):
        return cell, record
    key = cell.id, cell.bundle.digest
    if key not in runner.operator_bundles:
        runner.console.say(f"Looking for the failure of {cell.repro} in its operators alone ...")
        runner.operator_bundles[key] = as_operators(runner, cell, record)
    return runner.operator_bundles[key] or (cell, record)
