"""Importing a file in KernelBench's form. Its bundle is remembered while it and the modules beside it stay the same."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import Bundle, load_bundle, read_python, write_meta
from ..core.flags import HAND_WRITTEN
from ..core.jobs import ImportKernel
from ..core.python_names import PythonNames
from ..core.serial import to_json
from ..environments.releases import Release
from ..errors import InputError
from ..files import digest_of, file_digest, own_code
from ..hosts.execution.runner import Runner
from ..sources.kernels import modules_beside
from .importing import GivenScript

# In elements of all its tensors: the most that is run as it is, and what a larger program is scaled down to. Judging
# a result takes up to a hundred runs, and Triton's interpreter a millisecond or more for each program of a grid.
ON_GPU = (1 << 27, 1 << 24)
ON_CPU = (1 << 24, 1 << 19)
INTERPRETED = (1 << 21, 1 << 16)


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
        self.modules = modules_beside(self.path, source.spec.text)
        uses_triton = self.names.uses("triton") or any("triton" in read_python(file) for file in self.modules)
        self.limits = ON_GPU if on_gpu else INTERPRETED if uses_triton else ON_CPU
        beside = [(file.relative_to(self.path.parent), file_digest(file)) for file in self.modules]
        key = digest_of(
            source.spec.text, beside, source.requirements, self.limits, runner.options.variables, own_code()
        )
        self.folder = runner.pool.settings.root / "imports" / key

    def remembered(self) -> list[Bundle] | None:
        with contextlib.suppress(InputError, FileNotFoundError):
            return [load_bundle(self.folder, self.source.argument, self.source.name)]
        return None

    def obtain(self) -> list[Bundle]:
        if known := self.remembered():
            return known
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent, prefix=".") as scratch:
            self.write(new := Path(scratch, "new"))
            if self.remembered() is None:  # Unless another run was quicker.
                shutil.rmtree(self.folder, ignore_errors=True)
                with contextlib.suppress(OSError):
                    new.rename(self.folder)
        return [load_bundle(self.folder, self.source.argument, self.source.name)]

    def write(self, folder: Path) -> None:
        source = self.source
        pool = self.runner.pool
        cell = Cell(source.unrecorded(), self.releases[0], "cpu", "native", "default", {})
        path = pool.scratch.reachable(self.path.parent, [self.path, *self.modules]) / self.path.name
        task = self.runner.task(cell, ImportKernel(str(path), source.spec.text, *self.limits))
        outcome = pool.perform(replace(task, doing=f"Reading {source.argument}"))
        limitations = outcome.value("making its inputs")
        folder.mkdir()
        for file in self.modules:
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
