"""Running a script as it was written, and again in other ways where that decides what its ending means."""

import contextlib
import re
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...cells.cell import Cell
from ...config.bundle import Script
from ...core.devices import is_accelerator, torch_device
from ...core.evidence import Death, Ending, Evidence, ScriptRun, Stage, Tolerance
from ...core.failures import OWN_FRAMES
from ...core.jobs import Moment, Read, ScriptSpec, Tally, WatchScript
from ...core.judge import judge
from ...core.judge.scripts import contradicts
from ...core.python_names import PythonNames
from ...core.script_words import gap_in_bundle
from ...core.verdict import FAILING, WORST_FIRST
from ...files import read_json
from .pool import WorkerPool
from .reads import reads_of, withheld
from .scratch import copy_files, remove_folder
from .task import Outcome, Task

SIDE_FILES = (".pt", ".pth", ".bin", ".npy", ".npz", ".safetensors", ".py")
NOT_FOR_SCRIPTS = ("autocast", "candidate")  # A script makes its own calls.
OUTPUT = 2000
# How a write fails that a view cannot take. Torch's own writer says only that it cannot open the file.
REFUSED_WRITE = re.compile(
    r"Read-only file system|Value too large for defined data type|Permission denied|Device or resource busy: '"
    r"|Invalid cross-device link|File .* cannot be opened"
)
locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def runs_as_written(cell: Cell) -> bool:
    """A script cannot be cast, nor moved to a GPU."""
    written_for_it = cell.bundle.meta.reported_on.device == torch_device(cell.device)
    movable = not is_accelerator(cell.device) or cell.bundle.is_script_only or written_for_it
    return cell.bundle.script is not None and cell.dtype == "native" and movable


@contextlib.contextmanager
def one_execution(pool: WorkerPool, script: Script) -> Iterator[ScriptSpec]:
    """Under the sandbox it gets new copies of the files beside it that it names, and no others."""
    with alone(script):
        if not pool.settings.sandbox:
            yield script.spec
            return
        path = Path(script.spec.path)
        nearby = (file for file in path.parent.iterdir() if file.is_file())
        names = PythonNames(script.spec.text)
        named = [file for file in nearby if file.suffix in SIDE_FILES and is_named(file, names)]
        copy = pool.scratch.new_folder("copy")
        copy_files(path.parent, [path, *named], copy)
        try:
            yield replace(script.spec, path=str(copy / path.name))
        finally:
            remove_folder(copy)


def is_named(file: Path, names: PythonNames) -> bool:
    """In an import or a string. The suffix may be added only as the script runs."""
    return names.uses(file.stem) or any(file.stem in string for string in names.strings())


def alone(script: Script) -> threading.Lock:
    """Two runs of one script could take the same port, or meet in what --allow-write names."""
    takes_port = PythonNames(script.spec.text).uses("torch.distributed")
    return locks["a port" if takes_port else script.spec.path]


@dataclass(frozen=True)
class Watched:
    """One run, over all of its processes."""

    evidence: Evidence  # Of the worst call.
    script: ScriptRun
    reads: list[Read]
    code: str | None
    new_graphs: Sequence[str] = ()  # As in WatchScript.
    transforms: Sequence[str] = ()

    @property
    def fails(self) -> bool:
        return bool(self.evidence.stage) and judge(self.evidence).verdict in FAILING


def worst(found: list[Evidence]) -> Evidence:
    return min(found, key=lambda evidence: WORST_FIRST.index(judge(evidence).verdict), default=Evidence())


def tallies_of(outcome: Outcome[None]) -> dict[str, Tally]:
    files = sorted((outcome.folder / "tallies").glob("*.json"))
    return {path.stem: tally for path in files if (tally := read_json(path, Tally))}


def gather(outcome: Outcome[None], tallies: dict[str, Tally], job: WatchScript) -> tuple[Evidence, ScriptRun]:
    folder, exit = outcome.folder / "tallies", replace(outcome.exit, log=OWN_FRAMES.sub("", outcome.exit.log))
    moments = {path.stem: moment for path in sorted(folder.glob("*.now")) if (moment := read_json(path, Moment))}
    found = [replace(t.worst, proof=t.proof, compilation=t.compilation) for t in tallies.values() if t.worst]
    failure = tallies["main"].failure if "main" in tallies else None
    if outcome.reply and outcome.reply.failure:  # Ours, before the script could start.
        found.append(Evidence(Stage.SETUP, failure=outcome.reply.failure))
    unavailable = [t.unavailable for t in tallies.values()] + [outcome.reply and outcome.reply.unavailable]
    wanted = torch_device(job.device)
    devices = {device for tally in tallies.values() for device in tally.devices}
    unavailable.append(f"the script does not use {job.device}" if devices and wanted not in devices else None)
    main = moments.get("main", Moment())
    if exit.killed_for or exit.trouble or (main.stage and not failure):
        found.append(Evidence(main.stage or Stage.EAGER, exit, place=main.place))
    # A process that the script started may be killed by the script itself, so only a report of its signal counts.
    elif failure and (named := re.search(r"terminated with signal (SIG(SEGV|FPE|ABRT|BUS|ILL))", failure.message)):
        died = Death(-signal.Signals[named[1]], exit.log)
        found += [Evidence(moment.stage, died, place=moment.place) for moment in moments.values() if moment.stage]
    evidence = next((Evidence(Stage.SETUP, unavailable=why) for why in unavailable if why), None) or worst(found)
    evidence = replace(evidence, toolchain_broken=any(tally.toolchain_broken for tally in tallies.values()) or None)
    pattern = rf'{re.escape(Path(job.script.path).name)}", line (\d{{1,5}})\b'
    script = ScriptRun(
        Ending(exit.status, failure, list(map(int, re.findall(pattern, failure.traceback if failure else "")))),
        exit.log[-OUTPUT:],
        calls=sum(moment.calls for moment in moments.values()),
        judged=sum(moment.judged for moment in moments.values()),
        compiled=sum(moment.compiled for moment in moments.values()),
        unjudged=[reason for tally in tallies.values() for reason in tally.unjudged][:5],
        fallback_random=any(tally.fallback_random for tally in tallies.values()),
        tested_generator=any(tally.tested_generator for tally in tallies.values()) or None,
        device_changed=any(tally.device_changed for tally in tallies.values()),
        write_refused=bool(failure and REFUSED_WRITE.search(failure.message)) or None,
        tests_left_out=sum(tally.tests_left_out for tally in tallies.values()) or None,
    )
    return evidence, script


@dataclass(frozen=True)
class AsWritten:
    pool: WorkerPool
    cell: Cell
    task: Callable[[WatchScript], Task[None]]
    tolerance: Tolerance | None

    def run(self, **ways: Any) -> Watched:
        """`ways` are fields of WatchScript."""
        cell, script = self.cell, self.cell.bundle.script
        assert script
        notes = [note for bundle in (cell.bundle, *script.others) for note in bundle.meta.notes]
        # Where bundles hold all of its calls, their own cells compile again for whatever that decides.
        ways["recompiles"] = bool(script.unrecorded or gap_in_bundle(notes, beyond_bundles=False))
        with one_execution(self.pool, script) as spec:
            seconds = self.pool.settings.timeout / 3
            job = WatchScript(spec, cell.device, cell.flag_set, tolerance=self.tolerance, seconds=seconds, **ways)
            task = replace(self.task(job), doing=f"{cell.id}, as written")
            outcome = self.pool.perform(task)
        tallies = tallies_of(outcome)
        evidence, seen = gather(outcome, tallies, job)
        reads = reads_of(outcome.folder, self.pool.settings.sandbox) if job.judges else []
        beyond_bundles = bool(job.transforms) or any(tally.beyond_bundles for tally in tallies.values())
        seen = replace(
            seen,
            withheld=withheld(reads, {*task.variables, *task.environ}),
            unrecorded=script.unrecorded or gap_in_bundle(notes, beyond_bundles),
        )
        code = outcome.folder / "output_code.py"
        text = code.read_text(errors="replace") if code.is_file() and not code.is_symlink() else None
        remove_folder(outcome.folder)
        return Watched(
            replace(evidence, peak_memory=outcome.peak_memory),
            seen,
            reads,
            text,
            new_graphs=[place for tally in tallies.values() for place in tally.new_graphs],
            transforms=[line for tally in tallies.values() for line in tally.transforms],
        )

    def run_judging_all(self) -> tuple[Watched, dict[str, Any]]:
        """Once more if need be, knowing beforehand what the first run missed. Also returns what was known."""
        watched = self.run()
        if watched.fails or watched.evidence.death or not (watched.new_graphs or watched.transforms):
            return watched, {}
        known = {"new_graphs": list(watched.new_graphs), "transforms": list(watched.transforms)}
        return self.run(**known), known

    def measure(self, explained: Callable[[], bool], repeats: bool = False) -> Watched:
        """`explained` says whether a bundle has a failure already, in which case no further run is needed.

        With `repeats`, the copies of its calls have been seen to be true to them.
        """
        if unfit := [key for key in NOT_FOR_SCRIPTS if key in self.cell.flag_set]:
            why = f"the flag {unfit[0]} applies only to a bundle"
            return Watched(Evidence(Stage.SETUP, unavailable=why), ScriptRun(Ending(None)), [], None)
        first, known = self.run_judging_all()
        script, reads = first.script, list(first.reads)
        gave_no_answer = first.evidence.unavailable or first.evidence.toolchain_broken
        if gave_no_answer or ((first.evidence.death or script.write_refused) and not first.fails):
            return first
        if first.fails and not repeats and not explained():
            # Only a copy that is true to the original can convict it.
            control = self.run(compiles=False, **known)
            script = replace(script, differs_from_copy=control.evidence.place if control.fails else None)
            script = replace(script, without_compiler=control.script.ending if script.ending.status else None)
        if first.fails or not (script.ending.status or script.fallback_random) or not script.compiled:
            return replace(first, script=script)
        # Before asking, which waits for the bundle's own run.
        unwatched = self.run(judges=False).script.ending if script.fallback_random else None
        if explained():
            return replace(first, script=script)
        script = replace(script, unwatched=unwatched)
        if (script.unwatched or script.ending).status:
            script = replace(script, without_compiler=self.run(compiles=False, judges=False).script.ending)
        if not contradicts(script):
            return replace(first, script=script)
        script = replace(script, unwatched=script.unwatched or self.run(judges=False).script.ending)
        if not contradicts(script):
            return replace(first, script=replace(script, unjudged=["the script fails only while it is watched"]))
        if script.fallback_random and script.ending.is_like(script.without_compiler):
            other = self.run(compiles=False, judges=False, other_random_numbers=True).script.ending
            script = replace(script, with_other_random_numbers=other)
        found = replace(first, script=script)
        if judge(replace(first.evidence, script=script)).verdict == "inconclusive" and script.ending.status:
            again = self.run(substitutes=True, **known)  # It may get further, and meet a fault there.
            script = replace(script, with_eager_values=again.script.ending, calls=again.script.calls)
            script = replace(script, judged=again.script.judged, unjudged=[*script.unjudged, *again.script.unjudged])
            evidence = (
                worst([first.evidence, again.evidence]) if first.evidence.stage and again.fails else first.evidence
            )
            found = replace(found, evidence=evidence, script=script, reads=reads + again.reads)
        return found
