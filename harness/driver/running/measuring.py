"""Running a cell's bundle and judging it. Nothing is stored in the results."""

import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...core.devices import INTERPRETER
from ...core.evidence import Evidence, RunConditions
from ...core.flags import is_hand_written
from ...core.jobs import Read, RunCell
from ...core.judge import Cause, Judgement, judge
from ...core.private_text import CONCEALED
from ...core.serial import to_json
from ...core.verdict import TRANSIENT
from ..cells.cell import Cell
from ..environments.environment import Environment
from ..files import cache_folder, digest_of
from ..results.record import Record
from .as_written import runs_as_written
from .cell_jobs import CellJobs
from .doctor import Doctor, rests_on
from .journal import Experiment, Journal
from .obstacles import obstacle
from .reads import reads_of_bundle
from .record_keys import RecordKeys
from .task import Task, evidence_of
from .variants import perform_with_variants, rewrite_of, with_saved_variants
from .versions import packages_used


class Measurer:
    def __init__(self, jobs: CellJobs, results: Path, warn: Callable[[str], None]) -> None:
        self.jobs = jobs
        self.pool = jobs.pool
        self.results = results
        self.warn = warn
        self.keys = RecordKeys(jobs)
        self.doctor = Doctor(jobs.pool, jobs.options.variables)
        self.journal: Journal | None = None

    def record(
        self,
        cell: Cell,
        judgement: Judgement,
        environment: Environment | None = None,
        reads: list[Read] | None = None,
    ) -> Record:
        axes = (cell.repro, cell.env, cell.torch, cell.device, cell.dtype, cell.flags)
        key = None if judgement.verdict in TRANSIENT else self.keys.key(cell, environment, reads)
        packages = packages_used(cell, environment) if environment else {}
        return Record(
            *axes,
            verdict=judgement.verdict,
            reason=judgement.reason,
            bundle=cell.bundle.digest,
            machine=self.pool.machine.description,
            key=key,
            resolution=judgement.resolution,
            severity=judgement.severity,
            flag_set=cell.flag_set,
            settings=cell.settings,
            limitations=list(judgement.limitations),
            packages=packages,
            environment=environment.summary if environment else {},
            finished=round(time.time(), 3),
        )

    def judged(self, cell: Cell, evidence: Evidence) -> tuple[Evidence, Judgement]:
        """A verdict holds only if the build passes the checks that it rests on."""
        conditions = RunConditions(
            tolerance=self.jobs.options.tolerance,
            interpreted=cell.device == INTERPRETER or None,
            isolated=self.pool.settings.isolate,
        )
        evidence = evidence.under(conditions)
        needed = rests_on(
            evidence, cell.settings, judge(evidence, cast=cell.dtype != "native").verdict
        )
        checks = (
            self.doctor.check(name, cell.release, cell.requirements, cell.device) for name in needed
        )
        evidence = evidence.under(
            RunConditions(failed_checks=[check for check in checks if not check.ok] or None)
        )
        judgement = judge(evidence, cast=cell.dtype != "native")
        if judgement.cause is Cause.DISK_FULL:  # A stored reason names no folder.
            self.warn(
                f"The disk that holds {cache_folder()} is full. Free some space, "
                "or set REPROMATRIX_CACHE."
            )
        return evidence, judgement

    def measure(self, cell: Cell, task: Task[Evidence] | None = None) -> tuple[Record, str | None]:
        """Run one cell's bundle without storing it. Also returns the code that was generated."""
        if ruled_out := obstacle(cell, self.pool.machine):
            return self.record(cell, judge(ruled_out)), None
        task = task or self.jobs.cell_task(cell, losses=True)
        return self.perform(cell, task)

    def experiment(
        self, cell: Cell, task: Task[Evidence] | None = None
    ) -> tuple[Record, str | None]:
        """Does what `measure` does, for a changed copy of a cell.

        The journal may know the result already.
        """
        task = task or self.jobs.cell_task(cell)
        environment = self.jobs.environment_of(cell)
        if self.journal is None or environment is None or task.isolate:
            return self.measure(cell, task)
        assert isinstance(task.job, RunCell)
        job = replace(task.job, program=replace(task.job.program, folder="", weights_cache=None))
        key = digest_of(cell.bundle.digest, environment.identity, to_json(job), self.keys.context)
        known = self.journal.find(key)
        if known is None:
            known = Experiment(*self.measure(cell, task))
            self.journal.keep(key, known)
        return known.record, known.code

    def perform(self, cell: Cell, task: Task[Evidence]) -> tuple[Record, str | None]:
        outcome = perform_with_variants(self.pool, task)
        evidence = with_saved_variants(self.results, cell, evidence_of(outcome), outcome.folder)
        if is_hand_written(cell.settings):
            evidence = replace(evidence, rewrite=rewrite_of(cell, evidence))
        evidence = evidence.limited_by(*cell.bundle.meta.limitations)
        evidence, judgement = self.judged(cell, evidence)
        environment = self.jobs.environment_of(cell)
        if judgement.cause is Cause.DAMAGED_CACHE and environment and not task.isolate:
            damaged = re.findall(
                r"(/[^\n:'\"]+\.so)\b", evidence.failure.message if evidence.failure else ""
            )
            self.pool.cache_for(environment, task.at_start).discard(damaged)
            return self.measure(cell, replace(task, isolate=True))
        code = outcome.folder / "output_code.py"
        text = (
            code.read_text(errors="replace") if code.is_file() and not code.is_symlink() else None
        )
        reads = None if runs_as_written(cell) else reads_of_bundle(outcome.folder)
        shutil.rmtree(outcome.folder, ignore_errors=True)
        record = self.record(cell, judgement, environment, reads)
        return replace(record, evidence=evidence, seconds=outcome.exit.after or 0), text

    def with_own_names(self, cell: Cell, record: Record) -> Record:
        """A stored record may have keys concealed in the paths of its results, and then names no
        real result.
        """
        paths = (
            f"{one.path} {one.mismatch and one.mismatch.other}" for one in record.evidence.outputs
        )
        if not any(CONCEALED in path for path in paths):
            return record
        again = self.measure(cell)[0]
        return again if again.verdict == record.verdict else record
