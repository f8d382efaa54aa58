"""Importing scripts: each is recorded in a worker, checked in another, and remembered until it changes."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import load_bundle, write_meta
from ..core import words
from ..core.evidence import Stage
from ..core.jobs import CheckRecording, Digests, RecordScript
from ..environments.releases import Release
from ..errors import InputError, ReproMatrixError
from ..files import digest_of, file_digest, own_code, read_json, write_json
from ..hosts.execution.runner import Runner
from ..hosts.execution.task import Task
from ..sources.scripts import why_nothing

SIDE_FILES = (".pt", ".pth", ".bin", ".npy", ".npz", ".safetensors", ".py")
WAY_OUT = "Write model.py and input.pt by hand (docs/bundles.md), or use repromatrix.capture in the program."


@dataclass(frozen=True)
class Imported:
    folders: dict[int, Path]  # By the compiled object's number, from 1.
    problems: list[str]


@dataclass(frozen=True)
class Manifest:
    reads: dict[str, str | None]  # Digests of the files beside the script that it opened.
    numbers: list[int]
    problems: list[str]


class Importer:
    def __init__(self, runner: Runner, releases: Sequence[Release], requirements: tuple[str, ...]) -> None:
        self.runner, self.pool, self.requirements = runner, runner.pool, requirements
        exists = functools.partial(self.pool.provider.exists, requirements=requirements)
        self.releases = sorted(releases, key=lambda release: (exists(release), release.order), reverse=True)

    def home(self, text: str) -> Path:
        key = digest_of(text, self.requirements, bool(self.pool.machine.gpus), own_code())
        return self.pool.settings.root / "imports" / key

    def side_files(self, path: Path, names: list[str]) -> dict[str, str | None]:
        return {name: file_digest(path.parent / name) if (path.parent / name).is_file() else None for name in names}

    def remembered(self, path: Path, text: str) -> Imported | None:
        for manifest in self.home(text).glob("[!.]*/import.json"):
            known = read_json(manifest, Manifest)
            if known and self.side_files(path, list(known.reads)) == known.reads:
                folders = {number: manifest.parent / str(number) for number in known.numbers}
                if all((folder / "input.pt").exists() for folder in folders.values()):
                    return Imported(folders, known.problems)
        return None

    def obtain(self, path: Path, text: str) -> Imported:
        """A script that one release cannot run may well run on another."""
        if known := self.remembered(path, text):
            return known
        failures = []
        for release in self.releases[:3]:
            try:
                return self.record(path, text, release)
            except ReproMatrixError as error:
                failures.append(error)
        raise failures[0]

    def record(self, path: Path, text: str, release: Release) -> Imported:
        folder = path.absolute().parent
        nearby = folder.iterdir() if self.pool.settings.sandbox else ()
        beside = [file for file in nearby if file.suffix in SIDE_FILES and file.stem in text and file.is_file()]
        script = self.pool.scratch.reachable(folder, [path.absolute(), *beside]) / path.name
        gpu = bool(self.pool.machine.gpus)
        # A script may compile nothing unless it believes that there is a GPU.
        for pretend in (False, True) if "is_available" in text and not gpu else (False,):
            outcome = self.pool.perform(
                Task(release, RecordScript(str(script), text, pretend), self.requirements, gpu=gpu)
            )
            if outcome.reply is None and outcome.stage is Stage.EAGER and not outcome.exit.killed_for:
                ending = words.ending(outcome.exit.status)
                raise InputError(
                    f"without the compiler, its process {ending}. Mend the script so that it runs in eager."
                )
            if (result := outcome.value("recording it")).repros:
                break
        folders, problems = {}, []
        for number, repro in enumerate(result.repros, 1):
            try:
                if repro.problem is not None:
                    raise InputError(repro.problem)
                self.check(outcome.folder / str(repro.folder), release, repro.outputs)
                folders[number] = outcome.folder / str(repro.folder)
            except ReproMatrixError as error:
                which = f"compiled object {number}: " if len(result.repros) > 1 else ""
                problems.append(f"{which}{str(error).rstrip('.')}. {WAY_OUT}")
        if not folders:
            raise InputError(problems[0] if problems else why_nothing(result, path.name))
        return self.keep(path, text, Imported(folders, problems), result.reads)

    def check(self, folder: Path, release: Release, outputs: Digests) -> None:
        if any(path.is_symlink() for path in (folder, *folder.rglob("*"))):
            raise InputError("the recording holds a link")
        bundle = load_bundle(folder, name="recorded")
        on_gpu = self.pool.machine.gpus and bundle.meta.reported_on.device == "cuda"
        program = self.runner.program(Cell(bundle, release, "cuda" if on_gpu else "cpu", "native", "default", {}))
        task = Task(release, CheckRecording(program, outputs), self.requirements, gpu=bool(on_gpu))
        if differing := self.pool.perform(task).value("the recorded bundle does not run"):
            note = f"In eager this bundle differs from its script in {differing[0]}: "
            note += "the script has state or randomness that was not recorded."
            write_meta(
                folder, {**bundle.meta.model_dump(mode="json", exclude_unset=True), "notes": [*bundle.meta.notes, note]}
            )

    def keep(self, path: Path, text: str, imported: Imported, reads: list[str]) -> Imported:
        digests = self.side_files(path, reads)
        target = self.home(text) / digest_of(digests)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            for number, folder in imported.folders.items():
                shutil.copytree(folder, Path(scratch, "new", str(number)))
            write_json(
                Path(scratch, "new", "import.json"), Manifest(digests, list(imported.folders), imported.problems)
            )
            if self.remembered(path, text) is None:  # Unless another run was quicker.
                shutil.rmtree(target, ignore_errors=True)
                with contextlib.suppress(OSError):
                    Path(scratch, "new").rename(target)
        return self.remembered(path, text) or imported
