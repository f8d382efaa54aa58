"""Running cells on a Slurm cluster that shares a file system with this machine."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.devices import is_accelerator
from ...core.evidence import Evidence
from ...core.judge import judge
from ..cells.cell import Cell
from ..console import Console
from ..environments.machine import LIST_GPUS, Gpu, cards_in, output_of
from ..environments.provider import Provider
from ..errors import InputError, MachineError, interrupted
from ..results.record import Record, Subject
from ..results.store import Store
from ..running.cell_jobs import RunOptions
from ..running.confirming import run_and_confirm
from ..running.pool import PoolSettings, open_pool
from ..running.runner import Runner
from . import HostOptions

POLL_SECONDS = 2
MINUTES = 60
CORES = 2  # Of each job, unless -j says otherwise.
MOST_SUBMISSIONS = 4
# Polls for which a job may be out of the queue before its result appears on a shared disk.
MISSES = 3


@dataclass(frozen=True)
class Batch:
    """What one array task does.

    Finished cells are stored as it goes, so starting it again resumes it.
    """

    cells: list[Cell]
    settings: PoolSettings
    options: RunOptions
    results: Path

    def __call__(self) -> list[Record]:
        # submitit ignores SIGTERM, which would keep a cancelled job running. The workers end with
        # this process.
        signal.signal(signal.SIGTERM, lambda *details: os._exit(128 + signal.SIGTERM))
        console = Console(yes=True)
        with open_pool(self.settings, console) as pool:
            return run_and_confirm(
                Runner(pool, Store(self.results), console, self.options), self.cells
            )

    def checkpoint(self) -> object:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def batches(cells: Sequence[Cell], size: int) -> list[list[Cell]]:
    """One environment and device each, with a repro's cells together where they fit."""
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.release, cell.requirements, cell.device), []).append(cell)
    return [
        group[start : start + size]
        for group in groups.values()
        for start in range(0, len(group), size)
    ]


def queued(jobs: Sequence[Any]) -> set[str] | None:
    """Asks squeue, since sacct needs accounting. None where it does not answer."""
    # Without --all, it leaves out hidden partitions.
    options = ["--all", "--noheader", "--array", "--format=%i"]
    done = subprocess.run(
        ["squeue", *options, "--user", str(os.getuid())], capture_output=True, text=True
    )
    return {job.job_id for job in jobs} & set(done.stdout.split()) if done.returncode == 0 else None


def gpus_of_nodes(cluster: HostOptions, note: Callable[[str], None]) -> tuple[Gpu, ...]:
    """A login node has no GPU, or another one than the jobs will get, and the build of torch has to
    suit theirs.
    """
    partition = cluster.gpu_partition or cluster.partition
    options = ["--gres=gpu:1", "--time=2", *([f"--partition={partition}"] if partition else [])]
    options += [f"--{option.lstrip('-')}" for option in cluster.extra]
    note("Asking a GPU node which card and driver it has. This waits in the queue.")
    gpus = tuple(cards_in(output_of("srun", *options, *LIST_GPUS, timeout=None) or ""))
    if not gpus:
        note(
            "No GPU node answered, so PyPI's build of torch is installed. A tag, "
            "as in 2.12.1+cu126, takes another."
        )
    return gpus


class Dispatcher:
    def __init__(self, runner: Runner, cluster: HostOptions) -> None:
        try:
            import submitit
        except ImportError:
            raise InputError(
                "--slurm needs submitit. Install repromatrix with its `slurm` extra."
            ) from None
        if not shutil.which("sbatch"):
            raise InputError(
                "--slurm needs sbatch, which is not on the PATH. Run this on a login node."
            )
        if bad := [option for option in cluster.extra if "=" not in option]:
            raise InputError(f'--sbatch takes KEY=VALUE, like account=research, not "{bad[0]}".')
        self.submitit = submitit
        self.runner = runner
        self.pool = runner.pool
        self.cluster = cluster
        self.cores = self.pool.settings.jobs or CORES
        self.active: dict[Any, tuple[Batch, int]] = {}
        self.misses: dict[object, int] = {}  # Polls in a row that did not find a job in the queue.

    def install(self, cells: Sequence[Cell]) -> None:
        """Here, since compute nodes often have no network."""
        own = self.pool.provider
        note = self.runner.console.note
        on_cuda = [cell.release for cell in cells if cell.device == "cuda"]
        needs_choice = any(not (release.python or release.tag) for release in on_cuda)
        gpu_node = replace(
            self.pool.machine, gpus=gpus_of_nodes(self.cluster, note) if needs_choice else ()
        )
        for_gpus, for_cpus = (
            Provider(
                replace(own.indexes, machine=gpu_node, for_gpu=gpu),
                note,
                lambda question: True,
                own.budget,
            )
            for gpu in (True, False)
        )
        for cell in {
            (cell.release, cell.requirements, cell.device): cell for cell in cells
        }.values():
            self.pool.provider.approve(cell.release, cell.requirements, cell.repro)
            provider = for_gpus if cell.device == "cuda" else for_cpus
            self.pool.cleanup.callback(provider.let_go)
            provider.approve(cell.release, cell.requirements, cell.repro)
            provider.get(cell.release, cell.requirements)

    def submit(self, work: list[Batch], attempt: int) -> None:
        extra = dict(option.lstrip("-").split("=", 1) for option in self.cluster.extra)
        for gpu in (False, True):
            if chosen := [batch for batch in work if is_accelerator(batch.cells[0].device) == gpu]:
                executor = self.submitit.SlurmExecutor(
                    self.runner.store.folder.absolute() / ".repromatrix" / "slurm",
                    max_num_timeout=MOST_SUBMISSIONS,
                )
                partition = (self.cluster.gpu_partition if gpu else None) or self.cluster.partition
                executor.update_parameters(
                    job_name="repromatrix",
                    time=MINUTES,
                    cpus_per_task=self.cores,
                    partition=partition,
                    gres="gpu:1" if gpu else None,
                    additional_parameters={"requeue": True, **extra},
                )
                try:
                    jobs = executor.submit_array(chosen)
                except self.submitit.core.utils.FailedJobError as error:
                    hint = " Pass --device cpu if it has no GPUs." if gpu else ""
                    raise MachineError(
                        f"Slurm refused the jobs: {' '.join(str(error).split())}.{hint}"
                    ) from error
                self.active.update(
                    {job: (batch, attempt) for job, batch in zip(jobs, chosen, strict=True)}
                )
                self.runner.console.say(
                    f"Submitted Slurm job {jobs[0].job_id.partition('_')[0]} "
                    f"with {len(jobs)} tasks."
                )

    def failed(self, batch: Batch, reason: str) -> list[Record]:
        """Cells that the job did finish are in the results already; this run reports the whole
        batch as unanswered.
        """
        return [
            self.runner.measurer.record(cell, judge(Evidence.of_trouble(reason)))
            for cell in batch.cells
        ]

    def collect(self, job: Any, batch: Batch) -> list[Record]:
        kind, value = self.submitit.core.utils.pickle_load(job.paths.result_pickle)
        if kind == "success":
            return list(value)
        return self.failed(
            batch, f"Slurm job {job.job_id} failed: {str(value).strip().splitlines()[-1]}"
        )

    def poll(self) -> list[Record]:
        """The records of the jobs that have ended since the last time."""
        present = queued(list(self.active))
        records = []
        for job in list(self.active):
            is_gone = present is not None and job.job_id not in present
            self.misses[job] = self.misses.get(job, 0) + 1 if is_gone else 0
            has_result = is_gone and job.paths.result_pickle.exists()
            if has_result or self.misses[job] >= MISSES:
                records += self.finish(job, has_result)
        return records

    def finish(self, job: Any, has_result: bool) -> list[Record]:
        batch, attempt = self.active.pop(job)
        if has_result:
            return self.collect(job, batch)
        if attempt < MOST_SUBMISSIONS:  # Pre-empted without being requeued.
            self.submit([batch], attempt + 1)
            return []
        return self.failed(batch, f"Slurm ended its job {attempt} times; see {job.paths.stderr}")

    def run(self, cells: Sequence[Cell]) -> list[Record]:
        for bundle in {cell.repro: cell.bundle for cell in cells}.values():
            self.runner.store.save_subject(Subject.of(bundle))
        self.install(cells)
        settings = replace(self.pool.settings, jobs=self.cores)
        folder = self.runner.store.folder.absolute()
        records: dict[str, Record] = {}
        try:
            groups = batches(cells, self.cluster.batch)
            self.submit(
                [Batch(group, settings, self.runner.options, folder) for group in groups], 1
            )
            with self.runner.console.progress(len(cells)) as advance:
                while self.active:
                    if interrupted.wait(POLL_SECONDS):
                        raise KeyboardInterrupt
                    for record in self.poll():
                        records[record.id] = record
                        advance(f"{record.verdict:<10} {record.id}")
        finally:
            if self.active:
                subprocess.run(["scancel", *(job.job_id for job in self.active)], check=False)
        return [records[cell.id] for cell in cells]


def run(runner: Runner, cells: Sequence[Cell], options: HostOptions) -> list[Record]:
    return Dispatcher(runner, options).run(cells)
