"""Compile caches: kept apart wherever torch's own keys would mix them up, and repaired after a
kill.
"""

import contextlib
import fcntl
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...core.files import ISA_PROBE_MARKS, write_atomically
from ..environments.environment import Environment
from ..environments.machine import Machine
from ..files import digest_of
from .variables import toolchain_variables


def is_whole_library(path: Path) -> bool:
    """An ELF file ends with its section table, whose place and size the header gives."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return sys.platform == "darwin" and len(header) == 64
    table, entry_size, entries = struct.unpack_from("=Q10xHH", header, 40)
    return bool(table and table + entry_size * entries <= path.stat().st_size)


def copy_isa_probes(source: Path, target: Path) -> None:
    """In an empty cache torch first builds a test library for each vector ISA, which takes longer
    than most repros.
    """
    for probe in source.glob("*/*.cpp"):
        if not probe.is_symlink() and b"_chk_kernel" in probe.read_bytes():
            for path in probe.parent.glob(f"{probe.name.partition('.')[0]}.*"):
                copy = target / path.relative_to(source)
                if (
                    not copy.exists()
                    and not path.is_symlink()
                    and (path.suffix != ".so" or is_whole_library(path))
                ):
                    write_atomically(copy, path.read_bytes())


@dataclass(frozen=True)
class CompileCache:
    folder: Path

    @classmethod
    def of(
        cls, root: Path, environment: Environment, machine: Machine, variables: dict[str, str]
    ) -> "CompileCache":
        # A kernel built for one vector ISA gives wrong values under another, and nothing in torch's
        # key says so.
        where = digest_of(
            machine.description["id"], variables, toolchain_variables(), environment.python
        )
        return cls(root / "compile" / f"{environment.identity}-{where[:10]}")

    @property
    def kernels(self) -> Path:
        return self.folder / "kernels"

    @property
    def toolchain(self) -> Path:
        return self.folder / "toolchain"

    def probed(self) -> dict[str, str]:
        """Torch's own switch for what it has found here before.

        It otherwise imports itself anew for each ISA.
        """
        works, fails = ((self.toolchain / name).exists() for name in ISA_PROBE_MARKS)
        return {"TORCHINDUCTOR_VEC_ISA_OK": "1"} if works and not fails else {}

    def enter(self) -> IO[str]:
        """Use the cache until the returned file is closed.

        Whoever finds it unused repairs it first.
        """
        for folder in (self.kernels, self.toolchain):
            folder.mkdir(parents=True, exist_ok=True)
        lock = (self.folder / "use").open("a")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.repair()
        fcntl.flock(lock, fcntl.LOCK_SH)
        return lock

    def repair(self) -> None:
        """A kill during linking leaves a short library, which later looks like a compiler crash.

        Only safe while nobody compiles here: a library being linked is short too.
        """
        # The next build would wait for it for ever.
        for lock in self.kernels.glob("extensions/**/lock"):
            lock.unlink(missing_ok=True)
        for library in (*self.kernels.glob("*/*.so"), *self.kernels.glob("extensions/**/*.so")):
            if not is_whole_library(library):
                library.unlink(missing_ok=True)
        vouched = "".join(
            path.read_text(errors="replace")
            for path in self.toolchain.glob("?" * 24)
            if path.is_file()
        )
        for header in self.toolchain.glob("*/precompiled_headers/*.gch"):
            if header.stem not in vouched:  # Perhaps cut short; torch would never build it again.
                header.unlink(missing_ok=True)

    def discard(self, damaged: list[str]) -> None:
        for name in damaged:
            if Path(name).resolve().is_relative_to(self.kernels.resolve()):
                Path(name).unlink(missing_ok=True)
