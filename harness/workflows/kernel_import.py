"""Importing a file in KernelBench's form. Its bundle is remembered while all that it read stays the same."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import Bundle, load_bundle, read_python, write_meta
from ..core.flags import HAND_WRITTEN
from ..core.jobs import ImportKernel, Read
from ..core.python_names import PythonNames
from ..core.serial import to_json
from ..environments.releases import Release
from ..errors import InputError
from ..files import digest_of, file_digest, own_code, read_json, write_json
from ..hosts.execution import reads
from ..hosts.execution.runner import Runner
from ..sources.kernels import files_named_in, modules_beside
from .importing import GivenScript

# In elements of all its tensors: the most that is run as it is, and what a larger program is scaled down to. Judging
# a result takes up to a hundred runs, and Triton's interpreter a millisecond or more for each program of a grid.
ON_GPU = (1 << 27, 1 << 24)
ON_CPU = (1 << 24, 1 << 19)
INTERPRETED = (1 << 21, 1 << 16)
READS = ".reads.json"  # A hidden file is no part of a bundle.


class KernelImporter:
    def __init__(self, runner: Runner, releases: Sequence[Release], source: GivenScript, on_gpu: bool) -> None:
        self.runner = runner
        self.releases = sorted(releases, key=lambda release: release.order, reverse=True)
        self.source = source
        self.path = Path(source.spec.path)
        self.names = PythonNames(source.spec.text)
        if source.args is not None:
            raise InputError(f"{source.argument} is a kernel file, which takes no --args.")
        if self.names.defines("build"):
            raise InputError(f"{source.argument} defines `build`, a name that its bundle needs. Rename that.")
        modules = modules_beside(self.path, source.spec.text)
        self.files = sorted({*modules, *files_named_in(self.path, source.spec.text)})
        uses_triton = self.names.uses("triton") or any("triton" in read_python(file) for file in modules)
        self.limits = ON_GPU if on_gpu else INTERPRETED if uses_triton else ON_CPU
        beside = [(file.relative_to(self.path.parent), file_digest(file)) for file in self.files]
        key = digest_of(
            source.spec.text, beside, source.requirements, self.limits, runner.options.variables, own_code()
        )
        self.home = runner.pool.settings.root / "imports" / key

    def remembered(self) -> list[Bundle] | None:
        for path in [] if self.runner.options.force else self.home.glob(f"[!.]*/{READS}"):
            known = read_json(path, list[Read])
            if known is not None and reads.unchanged(known):
                with contextlib.suppress(InputError, FileNotFoundError):
                    return [load_bundle(path.parent, self.source.argument, self.source.name)]
        return None

    def obtain(self) -> list[Bundle]:
        if known := self.remembered():
            return known
        self.home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.home, prefix=".") as scratch:
            self.write(new := Path(scratch, "new"))
            # Named after its contents, so that no bundle is replaced while another run uses it.
            folder = self.home / digest_of(load_bundle(new, name="new").digest, file_digest(new / READS))
            if not (folder / READS).exists():
                shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                new.rename(folder)
        return [load_bundle(folder, self.source.argument, self.source.name)]

    def write(self, folder: Path) -> None:
        source = self.source
        pool = self.runner.pool
        cell = Cell(source.unrecorded(), self.releases[0], "cpu", "native", "default", {})
        path = pool.scratch.reachable(self.path.parent, [self.path, *self.files]) / self.path.name
        task = self.runner.task(cell, ImportKernel(str(path), source.spec.text, *self.limits))
        outcome = pool.perform(replace(task, doing=f"Reading {source.argument}"))
        limitations = outcome.value("making its inputs")
        folder.mkdir()
        write_json(folder / READS, reads.reads_of(outcome.folder, pool.settings.sandbox))
        for file in self.files:
            relative = file.relative_to(self.path.parent)
            target = folder / ("original/model.py" if relative == Path("model.py") else relative)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        for name in ("model.py", "input.pt"):
            shutil.move(outcome.folder / name, folder / name)
        settings = {"candidate": HAND_WRITTEN} if self.names.defines("ModelNew") else {}
        # KernelBench leaves a model in training mode, as it is built.
        meta = {"train": None, "settings": settings, "requirements": list(source.requirements)}
        write_meta(folder, {**meta, "limitations": to_json(limitations)})
