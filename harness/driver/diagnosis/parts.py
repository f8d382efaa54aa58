"""Finding a submodule that fails alone, for a failure that vanishes once its program is traced."""

from dataclasses import replace

from ...core.jobs import RecordSubmodules
from ..cells.cell import Cell
from ..config.bundle import load_bundle, write_meta
from ..errors import ReproMatrixError
from .experiments import Experiments


def submodule_cells(experiments: Experiments) -> dict[str, Cell]:
    """Returns a cell for each submodule, by the name of each one's class, smallest first."""
    measurer = experiments.measurer
    cell = experiments.cell
    faults = experiments.record.evidence.faults
    job = RecordSubmodules(measurer.jobs.program(cell), faults[0].call if faults else None)
    outcome = measurer.jobs.perform(cell, job)
    cells = {}
    for number, name in enumerate(outcome.value("recording its submodules")):
        folder = outcome.folder / str(number)
        own = load_bundle(folder, name=cell.repro).meta
        inherited = cell.bundle.meta.model_dump(
            mode="json",
            include={"source", "reported_on", "seed", "requirements"},
            exclude_defaults=True,
        )
        write_meta(
            folder,
            {
                **inherited,
                "train": own.train,
                "grad": own.grad,
                "settings": {**own.settings, **cell.settings},
            },
        )
        cells[name] = replace(
            cell, bundle=load_bundle(folder, name=cell.repro), dtype="native", flag_set={}
        )
    return cells


def narrow_to_submodule(experiments: Experiments) -> str | None:
    """If one fails as the whole does, the experiments go on with it.

    Returns the name of its class.
    """
    try:
        cells = submodule_cells(experiments)
    except ReproMatrixError:
        return None
    key = experiments.record.failure_key
    name = experiments.first(
        list(cells), cells.__getitem__, lambda name, record: record.failure_key == key
    )
    if name and (record := experiments.outcome(name, cells.__getitem__)):
        experiments.cell = cells[name]
        experiments.record = record
    return name
