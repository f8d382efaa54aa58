"""Running cells: reuse what is stored, run the rest, judge each, and confirm what is new."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...cells.cell import Cell
from ...config.bundle import Bundle, own_files
from ...console import Console
from ...core.devices import INTERPRETER
from ...core.evidence import Evidence, Limitation, ScriptRun, Tolerance
from ...core.flags import READ_AT_IMPORT, is_hand_written, uses_inductor
from ...core.jobs import LISTED, A, Job, ProgramSpec, Read, RecordScript, RunBisector, RunCell, WatchScript
from ...core.judge import Cause, Judgement, judge
from ...core.judge.scripts import overrules
from ...core.private_text import CONCEALED, conceal
from ...core.serial import from_json, to_json
from ...core.verdict import CLEAN, FAILING, TRANSIENT
from ...core.words import count
from ...environments.environment import Environment
from ...errors import MachineError
from ...files import cache_folder, digest_of, own_code, write_json
from ...privacy.concealing import Concealer, concealer_for
from ...results.expectations import is_surprise
from ...results.footprint import footprint
from ...results.record import Record, Subject
from ...results.store import Store
from .as_written import AsWritten, runs_as_written
from .doctor import Doctor, rests_on
from .journal import Experiment, Journal
from .obstacles import obstacle, unused
from .own_reasons import keep_own_reason
from .pool import WorkerPool
from .reads import ReadMemo, reads_of_bundle
from .scheduling import work_through
from .task import GIB, Task, evidence_of
from .variables import ignored_variables, toolchain_variables
from .variants import has_its_bundles, perform_with_variants, rewrite_of, with_saved_variants, without_variants
from .versions import collect_versions, packages_used

FLAKY_RUNS = 4  # Further runs of a failure that did not repeat at once.


@dataclass(frozen=True)
class RunOptions:
    tolerance: Tolerance | None = None
    force: bool = False
    variables: dict[str, str] = field(default_factory=dict)  # From --env.


class Runner:
    def __init__(self, pool: WorkerPool, store: Store, console: Console, options: RunOptions) -> None:
        self.pool = pool
        self.store = store
        self.console = console
        self.options = options
        self.machine = pool.machine.description
        self.doctor = Doctor(pool, options.variables)
        given = options.tolerance, options.variables, pool.settings.allow_write
        self.context = digest_of(self.machine["id"], own_code(), toolchain_variables(), given)
        self.reads = ReadMemo(pool.settings.root / "reads")
        self.journal: Journal | None = None
        self.operator_bundles: dict[tuple[str, str], tuple[Cell, Record] | None] = {}  # By a cell's id and digest.

    def key(self, cell: Cell, environment: Environment | None, reads: list[Read] | None = None) -> str | None:
        """`reads` are those of a run that has just been made."""
        if environment is None:
            return None
        key = digest_of(cell.bundle.digest, environment.identity, cell.device, cell.dtype, cell.settings, self.context)
        if cell.variation:
            key = digest_of(key, to_json(cell.variation))
        return self.reads.key(key, reads) if runs_as_written(cell) else self.reads.key_of_bundle(key, reads)

    def program(self, cell: Cell) -> ProgramSpec:
        bundle = cell.bundle
        meta = cell.bundle.meta
        bundle.require_files()
        folder = self.pool.scratch.reachable(
            bundle.folder, own_files(bundle.folder) if self.pool.settings.sandbox else []
        )
        seeded = digest_of(bundle.digest, cell.settings.get("torch.default_dtype"))
        weights = str(self.pool.settings.root / "weights" / f"{seeded}.pt")
        return ProgramSpec(
            str(folder), cell.device, cell.dtype, cell.settings, meta.train, meta.grad, meta.seed, weights
        )

    def task(self, cell: Cell, job: Job[A], isolate: bool = False) -> Task[A]:
        given = self.options.variables
        settings = job.settings if isinstance(job, WatchScript) else cell.settings
        at_import = {name: value for name, value in given.items() if READ_AT_IMPORT.match(name)}
        return Task(
            cell.release,
            job,
            cell.requirements,
            {**at_import, **settings.get("env", {})},
            environ={
                name: value for name, value in given.items() if name not in {*at_import, *settings.get("env", {})}
            },
            doing=cell.id if isinstance(job, RunCell) else None,
            compiles=isinstance(job, RunCell | RunBisector | WatchScript) and uses_inductor(cell.settings),
            device=cell.device,
            isolate=isolate,
            threads=cell.settings.get("threads", 1),
            memory=GIB * (cell.bundle.ranks or 1) + 6 * cell.bundle.size,
            hidden=tuple(footprint(self.store.own)) if isinstance(job, RecordScript | WatchScript) else (),
        )

    def cell_task(
        self,
        cell: Cell,
        isolate: bool = False,
        listed: int = LISTED,
        watch: bool = False,
        losses: bool = False,
    ) -> Task[Evidence]:
        job = RunCell(self.program(cell), cell.variation, self.options.tolerance, listed, watch, losses)
        return self.task(cell, job, isolate)

    def record(
        self, cell: Cell, judgement: Judgement, environment: Environment | None = None, reads: list[Read] | None = None
    ) -> Record:
        return Record(
            *(cell.repro, cell.env, cell.torch, cell.device, cell.dtype, cell.flags),
            *(judgement.verdict, judgement.reason, cell.bundle.digest, self.machine),
            key=None if judgement.verdict in TRANSIENT else self.key(cell, environment, reads),
            resolution=judgement.resolution,
            severity=judgement.severity,
            flag_set=cell.flag_set,
            settings=cell.settings,
            limitations=list(judgement.limitations),
            packages=packages_used(cell, environment) if environment else {},
            environment=environment.summary if environment else {},
            finished=round(time.time(), 3),
        )

    def judged(self, cell: Cell, evidence: Evidence) -> tuple[Evidence, Judgement]:
        """A verdict holds only if the build passes the checks that it rests on."""
        evidence = replace(evidence, interpreted=cell.device == INTERPRETER or None)
        needed = rests_on(evidence, cell.settings, judge(evidence, cast=cell.dtype != "native").verdict)
        checks = (self.doctor.check(name, cell.release, cell.requirements, cell.device) for name in needed)
        evidence = replace(evidence, failed_checks=[check for check in checks if not check.ok] or None)
        judgement = judge(evidence, cast=cell.dtype != "native")
        if judgement.cause is Cause.DISK_FULL:  # A stored reason names no folder.
            self.console.note(
                f"The disk that holds {cache_folder()} is full. Free some space, or set REPROMATRIX_CACHE."
            )
        return evidence, judgement

    def as_written(self, cell: Cell, isolate: bool = False) -> AsWritten:
        return AsWritten(self.pool, cell, lambda job: self.task(cell, job, isolate), self.options.tolerance)

    def measure_with_script(self, cell: Cell, isolate: bool = False) -> tuple[Record, str | None]:
        """The bundle's verdict stands unless the script, as written, shows what no bundle of it does."""
        script = cell.bundle.script
        started = time.monotonic()
        assert script
        if obstacle(cell, self.pool.machine):
            return self.measure(cell)

        @functools.cache
        def explained() -> bool:
            others = (replace(cell, bundle=other) for other in script.others)
            records = itertools.chain([bundle.result()[0]], (self.stored(o) or self.measure(o)[0] for o in others))
            return any(record and record.given_verdict in FAILING for record in records)

        with ThreadPoolExecutor(1) as thread:  # The two runs share the machine as any two cells do.
            bundle = thread.submit(lambda: self.measure(cell) if script.recorded and not isolate else (None, None))
            watched = self.as_written(cell, isolate).measure(explained, repeats=isolate)
            own, code = bundle.result()
        if own and own.verdict == "skipped":
            return own, code
        evidence = replace(watched.evidence, script=watched.script, isolated=self.pool.settings.isolate)
        evidence, found = self.judged(cell, replace(evidence, tolerance=self.options.tolerance))
        if own and is_bundles_verdict(own, evidence, found, explained):
            evidence = beside_script(own.evidence, evidence, found)
            reusable = found.verdict not in ("error", "timeout")
            found = judge(evidence)
        else:
            reusable = True
            code = watched.code
        environment = self.pool.provider.described(cell.release, cell.requirements)
        record = self.record(cell, found, environment, watched.reads)
        seconds = round(time.monotonic() - started, 2)
        return replace(record, evidence=evidence, seconds=seconds, key=record.key if reusable else None), code

    def measure(self, cell: Cell, task: Task[Evidence] | None = None) -> tuple[Record, str | None]:
        """Run one cell's bundle without storing it. Also returns the code that was generated."""
        if ruled_out := obstacle(cell, self.pool.machine):
            return self.record(cell, judge(ruled_out)), None
        task = task or self.cell_task(cell, losses=True)
        return self.perform(cell, task)

    def experiment(self, cell: Cell, task: Task[Evidence] | None = None) -> tuple[Record, str | None]:
        """As `measure`, for a variation of a cell. The journal may know the result already."""
        task = task or self.cell_task(cell)
        environment = self.pool.provider.described(cell.release, cell.requirements)
        if self.journal is None or environment is None or task.isolate:
            return self.measure(cell, task)
        assert isinstance(task.job, RunCell)
        job = replace(task.job, program=replace(task.job.program, folder="", weights_cache=None))
        key = digest_of(cell.bundle.digest, environment.identity, to_json(job), self.context)
        known = self.journal.find(key)
        if known is None:
            known = Experiment(*self.measure(cell, task))
            self.journal.keep(key, known)
        return known.record, known.code

    def perform(self, cell: Cell, task: Task[Evidence]) -> tuple[Record, str | None]:
        outcome = perform_with_variants(self.pool, task)
        evidence = with_saved_variants(self.store, cell, evidence_of(outcome), outcome.folder)
        if is_hand_written(cell.settings):
            evidence = replace(evidence, rewrite=rewrite_of(cell, evidence))
        evidence = replace(evidence, isolated=self.pool.settings.isolate, tolerance=self.options.tolerance)
        evidence = evidence.limited_by(*cell.bundle.meta.limitations)
        evidence, judgement = self.judged(cell, evidence)
        environment = self.pool.provider.described(cell.release, cell.requirements)
        if judgement.cause is Cause.DAMAGED_CACHE and environment and not task.isolate:
            damaged = re.findall(r"(/[^\n:'\"]+\.so)\b", evidence.failure.message if evidence.failure else "")
            self.pool.cache_for(environment, task.at_start).discard(damaged)
            return self.measure(cell, replace(task, isolate=True))
        code = outcome.folder / "output_code.py"
        text = code.read_text(errors="replace") if code.is_file() and not code.is_symlink() else None
        reads = None if runs_as_written(cell) else reads_of_bundle(outcome.folder)
        shutil.rmtree(outcome.folder, ignore_errors=True)
        record = self.record(cell, judgement, environment, reads)
        return replace(record, evidence=evidence, seconds=outcome.exit.after or 0), text

    def stored(self, cell: Cell) -> Record | None:
        key = self.key(cell, self.pool.provider.described(cell.release, cell.requirements))
        record = self.store.find(cell.id, self.machine["id"])
        if self.options.force or record is None or key is None or record.key != key or record.evidence.failed_checks:
            return None
        if not has_its_bundles(self.store, record):
            return None
        return None if self.pool.settings.isolate and not record.evidence.isolated else replace(record, cached=True)

    def settle(self, cell: Cell) -> Record | None:
        """The cell's record, if it can be had without running anything."""
        if ruled_out := obstacle(cell, self.pool.machine):
            record = self.record(cell, judge(ruled_out))
            old = self.store.find(cell.id, self.machine["id"])
            if old and replace(old, finished=record.finished) == record:
                return replace(old, cached=old.verdict == "skipped")
            return self.store.save(record)
        return self.stored(cell)

    def run_one(self, cell: Cell) -> Record:
        record, code = self.measure_with_script(cell) if runs_as_written(cell) else self.measure(cell)
        if record.evidence.script and record.verdict not in FAILING:
            self.show_last_output(cell.repro, record.evidence.script)
        if code and record.verdict in FAILING:
            self.store.save_code(record, self.concealer(cell.bundle).code(code))
        public = self.store.save(self.public(cell.bundle, record))
        keep_own_reason(self.store.folder, record, public, self.options.variables.values())
        return public

    def public(self, bundle: Bundle, record: Record) -> Record:
        """As it may be stored and shown."""
        texts = {"reason": record.reason, "limitations": record.limitations, "evidence": record.evidence}
        public = self.concealer(bundle).data(to_json(texts))
        return replace(
            record,
            reason=public["reason"],
            limitations=from_json(list[Limitation], public["limitations"]),
            evidence=from_json(Evidence, public["evidence"]),
        )

    def concealer(self, bundle: Bundle) -> Concealer:
        return concealer_for(bundle, self.options.variables.values())

    def show_last_output(self, repro: str, script: ScriptRun) -> None:
        """What a script prints is never stored, and a stored message lacks its values. The terminal is the user's."""
        if script.ending.status and (lines := script.output.splitlines()):
            last = conceal(lines[-1], self.options.variables.values())
            self.console.note(f"{repro}: its output ends with: {last[:300]}")

    def with_own_names(self, cell: Cell, record: Record) -> Record:
        """A stored record may have keys concealed in the paths of its results, and then names no real result."""
        paths = (f"{one.path} {one.mismatch and one.mismatch.other}" for one in record.evidence.outputs)
        if not any(CONCEALED in path for path in paths):
            return record
        again = self.measure(cell)[0]
        return again if again.verdict == record.verdict else record

    def argument_path(self, repro: str) -> Path:
        """Of the argument that last named a repro, where that is a path which results must not hold."""
        return cache_folder() / "arguments" / f"{digest_of(self.store.folder.absolute(), repro)}.json"

    def save_subject(self, bundle: Bundle) -> None:
        self.store.save_subject(subject := Subject.of(bundle))
        if subject.argument == bundle.argument:
            self.argument_path(bundle.name).unlink(missing_ok=True)
        else:
            write_json(self.argument_path(bundle.name), os.path.abspath(bundle.argument))

    def note_what_is_left_out(self, cells: Sequence[Cell]) -> None:
        if ignored := [name for name in ignored_variables() if name not in self.options.variables]:
            self.console.note(f"The runs do not get your {', '.join(ignored)}. To pass a variable on, use --env NAME.")
        for device in set(self.pool.machine.others) - {cell.device for cell in cells}:
            self.console.note(unused(device))

    def run_pending(self, cells: list[Cell]) -> list[Record]:
        self.install_ahead(cells)
        with self.console.progress(len(cells)) as advance:

            def work(cell: Cell) -> Record:
                record = self.run_one(cell)
                advance(f"{record.verdict:<10} {record.id}")
                return record

            def prepare(cell: Cell) -> None:
                self.pool.prepare(self.task(cell, RunCell(ProgramSpec(""))))

            return work_through(self.longest_first(cells), work, self.pool.jobs, family, prepare)

    def run(self, cells: Sequence[Cell]) -> list[Record]:
        for bundle in {cell.repro: cell.bundle for cell in cells}.values():
            self.save_subject(bundle)
        records = {cell.id: record for cell in cells if (record := self.settle(cell))}
        if pending := [cell for cell in cells if cell.id not in records]:
            self.note_what_is_left_out(cells)
            records.update({record.id: record for record in self.run_pending(pending)})
        done = [records[cell.id] for cell in cells]
        collect_versions(self.pool, self.store, cells, done)
        return done

    def longest_first(self, cells: list[Cell]) -> list[Cell]:
        """Each repro's first flag set goes before any second one, which can then reuse its eager side."""
        seen: dict[tuple[object, ...], int] = {}
        rank = {}
        for cell in cells:
            group = (cell.repro, cell.release, cell.device, cell.dtype)
            rank[cell.id] = seen[group] = seen.get(group, -1) + 1
        releases = list(dict.fromkeys(cell.release for cell in cells))
        narrow = ("bfloat16", "float16")
        return sorted(
            cells, key=lambda c: (releases.index(c.release), rank[c.id], c.dtype not in narrow, -c.bundle.size)
        )

    def install_ahead(self, cells: Sequence[Cell]) -> None:
        needed = {(cell.release, cell.requirements): cell.repro for cell in cells}
        for (release, requirements), repro in needed.items():
            self.pool.provider.approve(release, requirements, repro)

        def install() -> None:
            for release, requirements in needed:
                with contextlib.suppress(MachineError):
                    if not self.pool.stopped:
                        self.pool.provider.get(release, requirements)

        threading.Thread(target=install, daemon=True).start()

    def run_and_confirm(self, cells: Sequence[Cell]) -> list[Record]:
        return self.confirm(cells, self.run(cells))

    def confirm(self, cells: Sequence[Cell], records: Sequence[Record]) -> list[Record]:
        """Of the failures that repro.yaml does not declare."""
        pairs = zip(cells, records, strict=True)
        surprises = [(cell, record) for cell, record in pairs if is_surprise(record, cell.bundle.meta.expected)]
        repeated = {record.id: record for record in self.confirm_each_repro(surprises)}
        return [repeated.get(record.id, record) for record in records]

    def confirm_each_repro(self, failures: Sequence[tuple[Cell, Record]]) -> list[Record]:
        """Repeat one failure for each repro and release, on stock torch in a new interpreter."""
        groups: dict[tuple[str, str], list[tuple[Cell, Record]]] = {}
        for cell, record in failures:
            groups.setdefault((cell.repro, cell.env), []).append((cell, record))
        doubtful = [group[0] for group in groups.values() if all(record.confirmed is None for _, record in group)]
        if doubtful:
            self.console.say(f"Repeating {count(len(doubtful), 'failure')} in a new process with an empty cache ...")
        return work_through(doubtful, lambda pair: self.repeat(*pair), self.pool.jobs)

    def repeat(self, cell: Cell, record: Record) -> Record:
        def shows() -> bool | None:
            if record.evidence.is_of_script:
                again = self.measure_with_script(replace(cell, variation=None), isolate=True)[0]
            else:
                alone = without_variants(self.store, cell, record)[0]
                again = self.measure(alone, self.cell_task(alone, isolate=True))[0]
            return again.verdict == record.verdict if again.verdict in CLEAN | FAILING else None

        first = shows()
        if first is None:
            return record
        runs = [True, first, *(() if first else (shows() for _ in range(FLAKY_RUNS - 1)))]
        shown = runs.count(True)
        total = len(runs) - runs.count(None)
        reason = (
            record.reason if first else f"The failure is flaky: it showed in {shown} of {total} runs. {record.reason}"
        )
        return self.store.save(replace(record, confirmed=first, repeats=[shown, total], reason=reason, cached=False))


def family(cell: Cell) -> tuple[object, ...]:
    return cell.release, cell.requirements, repr(cell.settings.get("env")), cell.device


def is_bundles_verdict(bundle: Record, as_written: Evidence, found: Judgement, explained: Callable[[], bool]) -> bool:
    """`found` is the verdict on the script as written, and `explained` says whether any of its bundles fails."""
    script = as_written.script
    assert script
    breaks_rule = as_written.broken_rule is not None
    is_unlike_script = any(limitation.kind == "recording" for limitation in bundle.limitations)
    if is_unlike_script and found.verdict in CLEAN:  # What fails only in such a recording is not the script's failure.
        return False
    if found.verdict == "broken" and breaks_rule:
        return False
    fails_alone = bundle.verdict in FAILING and found.verdict not in FAILING
    return fails_alone or not overrules(script, found.verdict, bundle.given_verdict) or explained()


def beside_script(bundle: Evidence, script: Evidence, found: Judgement) -> Evidence:
    """A script that passes as written makes up for whatever its recording lacks, and has limitations of its own."""
    assert script.script
    evidence = replace(bundle, script=replace(script.script, verdict=found.verdict, reason=found.reason))
    if found.verdict not in CLEAN or judge(bundle).verdict in FAILING:
        return evidence
    if evidence.proof and script.proof and script.proof.share:
        evidence = replace(evidence, proof=replace(evidence.proof, share=script.proof.share))
    return replace(evidence, limitations=script.limitations)
