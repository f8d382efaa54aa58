"""A cell's variants on the driver's side: going on after one has killed the worker, and saving
those that fail.
"""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ...core.evidence import Evidence, Rewrite
from ...core.flags import is_hand_written
from ...core.jobs import Attempt, RunCell
from ...core.judge.failures import ends_its_job
from ...core.variants import Change, FailingVariant, Variation
from ...core.verdict import FAILING
from ..cells.cell import Cell
from ..config.bundle import load_bundle, own_files, write_meta
from ..config.names import DTYPES
from ..errors import InputError, NoAnswer
from ..files import cache_folder, digest_of, read_log
from ..results.record import Record
from .pool import WorkerPool
from .scratch import copy_files
from .task import Outcome, Task, evidence_of

ALLOWANCE = 2  # Times the budget, beyond the cell's timeout: narrowing takes half as much again.


def fatal_attempt(last: Attempt, job: RunCell, outcome: Outcome[Evidence]) -> Attempt | None:
    """The last one with its evidence, if it is what ended the job and another job can go on from
    it.
    """
    if outcome.exit.trouble or (last.change == Change() and outcome.exit.killed_for):
        return None
    if last.is_over:
        return last if ends_its_job(last) else None
    death = replace(
        evidence_of(outcome), rewrite=Rewrite() if is_hand_written(job.program.settings) else None
    )
    return Attempt(last.change, True, death)


def perform_with_variants(pool: WorkerPool, task: Task[Evidence]) -> Outcome[Evidence]:
    """Each new job knows one more variant, which it does not run again. So this ends."""
    job = task.job
    if not isinstance(job, RunCell) or job.variation is None:
        return pool.perform(task)
    seconds = ALLOWANCE * job.variation.seconds if job.variation.explores else 0
    task = replace(task, timeout=pool.settings.timeout + seconds)
    started = time.monotonic()
    while True:
        outcome = pool.perform(replace(task, job=job))
        attempts = read_log(outcome.folder / "attempts", Attempt) if outcome.reply is None else []
        fatal = fatal_attempt(attempts[-1], job, outcome) if attempts else None
        if fatal is None:
            return outcome
        earlier = [*job.earlier, *(attempt for attempt in attempts[:-1] if attempt.is_over), fatal]
        job = replace(job, earlier=earlier, spent=time.monotonic() - started)
        shutil.rmtree(outcome.folder, ignore_errors=True)


def is_scaled_down(cell: Cell) -> bool:
    return is_hand_written(cell.settings) and any(
        one.kind == "size" for one in cell.bundle.meta.limitations
    )


def rewrite_of(cell: Cell, evidence: Evidence) -> Rewrite:
    rewrite = evidence.rewrite or Rewrite()
    if not is_scaled_down(cell):
        return rewrite
    return replace(rewrite, scaled_down="as a variant" if cell.variation else "without variants")


def dtype_of(cell: Cell, variant: FailingVariant) -> str:
    return variant.recipe.dtype if variant.recipe.dtype in DTYPES else cell.dtype


def meta_of(cell: Cell, variant: FailingVariant) -> dict[str, object]:
    """Returns a variant's repro.yaml, with the cell's own settings and axes, so that running the
    bundle by itself shows the failure.
    """
    own = cell.bundle.meta.model_dump(
        mode="json", exclude_unset=True, exclude={"expected", "matrix", "args"}
    )
    if is_scaled_down(cell):  # The variant's own input is all there.
        del own["limitations"]
    matrix = {"devices": [cell.device], "dtypes": [dtype_of(cell, variant)]}
    # They come from the data, and reports show notes.
    names_keys = "'" in variant.change or '"' in variant.change
    note = f"This is {cell.repro} with {'another input' if names_keys else variant.change}."
    return {
        **own,
        "settings": cell.settings,
        "matrix": matrix,
        "notes": [*cell.bundle.meta.notes, note],
    }


def private_place(results: Path, repro: str, bundle: str) -> Path:
    """A variant has the user's own weights, strings and modules, so it is kept in the cache."""
    return cache_folder() / "variants" / digest_of(results.absolute(), repro, bundle)


def save_variant(
    results: Path, cell: Cell, variant: FailingVariant, stored_input: Path
) -> FailingVariant:
    if not stored_input.is_file() or stored_input.is_symlink():
        return variant
    digest = digest_of(cell.id, cell.bundle.digest, repr(variant.recipe))
    name = f"variants/{variant.recipe.kind}-{digest[:8]}"
    target = private_place(results, cell.repro, name)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        folder = Path(scratch, "bundle")
        copy_files(
            cell.bundle.folder,
            [file for file in own_files(cell.bundle.folder) if file.suffix != ".md"],
            folder,
        )
        shutil.copyfile(stored_input, folder / "input.pt")
        write_meta(folder, meta_of(cell, variant))
        shutil.rmtree(target, ignore_errors=True)
        folder.replace(target)
    return replace(variant, bundle=name)


def with_saved_variants(results: Path, cell: Cell, evidence: Evidence, folder: Path) -> Evidence:
    if evidence.variants is None:
        return evidence
    failing = enumerate(evidence.variants.failing)
    saved = [
        save_variant(results, cell, variant, folder / f"variant{number}.pt")
        for number, variant in failing
    ]
    return replace(evidence, variants=replace(evidence.variants, failing=saved))


def has_its_bundles(results: Path, record: Record) -> bool:
    failing = record.evidence.variants.failing if record.evidence.variants else []
    return all(
        variant.bundle and private_place(results, record.repro, variant.bundle).is_dir()
        for variant in failing
    )


def with_given_input_only(cell: Cell) -> Cell:
    """One that was scaled down is itself a variant."""
    return replace(
        cell,
        variation=Variation(explores=False) if cell.variation and is_scaled_down(cell) else None,
    )


def without_variants(results: Path, cell: Cell, record: Record) -> tuple[Cell, Record]:
    """The cell of the one input that a record is about.

    What is found out about it counts for the original repro.
    """
    evidence = record.evidence
    if not evidence.variants or not evidence.is_of_variant or record.verdict not in FAILING:
        return with_given_input_only(cell), record
    variant = evidence.variants.failing[0]
    try:
        saved = load_bundle(
            private_place(results, cell.repro, str(variant.bundle)),
            cell.bundle.argument,
            cell.repro,
        )
    except InputError as error:
        raise NoAnswer(
            f"The bundle of the variant of {cell.id} that fails is gone. Run it again."
        ) from error
    bundle = replace(
        saved,
        meta=saved.meta.model_copy(update={"settings": cell.bundle.meta.settings}),
        origin=cell.bundle,
    )
    return replace(cell, bundle=bundle, variation=None, dtype=dtype_of(cell, variant)), record


def with_failing_variant_only(cell: Cell, record: Record) -> Cell:
    """Narrows the cell's variants, to look for that very failure on other releases."""
    variants = record.evidence.variants
    if cell.variation is None or variants is None or record.verdict not in FAILING:
        return cell
    if not record.evidence.is_of_variant:
        return with_given_input_only(cell)
    changes = [variants.failing[0].recipe]
    return replace(
        cell, variation=replace(cell.variation, explores=False, trials=0, changes=changes)
    )
