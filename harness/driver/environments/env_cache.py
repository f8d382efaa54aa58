"""The environments in the user's cache folder: their locks, their sizes and their removal."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from ..files import cache_folder, read_json
from . import uv
from .environment import Contents, Environment
from .machine import free_disk

READY = "ready"


@dataclass(frozen=True)
class CachedEnvironment:
    """Where one environment lives.

    Its description outlasts it, so stored results stay usable after eviction.
    """

    name: str

    @property
    def folder(self) -> Path:
        return cache_folder() / "envs" / self.name

    def beside(self, suffix: str) -> Path:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return self.folder.with_name(f"{self.name}.{suffix}")

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def is_ready(self) -> bool:
        return (
            (self.folder / READY).exists() and self.python.exists() and self.described() is not None
        )

    def described(self) -> Environment | None:
        contents = read_json(self.beside("json"), Contents)
        return Environment(self.python, contents, managed=True) if contents else None

    def last_used(self) -> float:
        ready = self.folder / READY
        return ready.stat().st_mtime if ready.exists() else 0.0

    def hold(self) -> IO[str]:
        """Keep others from removing it until the returned file is closed."""
        file = self.beside("use").open("a")
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    @contextlib.contextmanager
    def unused(self) -> Iterator[bool]:
        with self.beside("use").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True


def installed() -> list[CachedEnvironment]:
    """Least recently used first."""
    folders = (path for path in (cache_folder() / "envs").glob("*") if path.is_dir())
    # Ours are built under a lock. Any other folder there is the user's, and must never be evicted.
    found = [
        CachedEnvironment(path.name)
        for path in folders
        if path.with_name(f"{path.name}.lock").exists()
    ]
    return sorted(found, key=CachedEnvironment.last_used)


def disk_usage(*folders: Path) -> int:
    """Environments are hard links into uv's cache, so each file is counted once."""
    sizes = {}
    for folder in folders:
        for parent, _, files in os.walk(folder):
            for name in files:
                with contextlib.suppress(OSError):
                    status = os.lstat(os.path.join(parent, name))
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def compile_caches(cached: CachedEnvironment) -> list[Path]:
    environment = cached.described()
    roots = [cache_folder() / "compile", cache_folder() / "sandbox" / "compile"]
    if environment is None:
        return []
    return [path for root in roots for path in root.glob(f"{environment.identity}-*")]


def evict(cached: CachedEnvironment) -> bool:
    """Remove an environment that no run is using, its compile caches, and the downloads that only
    it needed.
    """
    with cached.unused() as free:
        if not free:
            return False
        (cached.folder / READY).unlink(missing_ok=True)
        for folder in (cached.folder, *compile_caches(cached)):
            shutil.rmtree(folder, ignore_errors=True)
    described = filter(None, (other.described() for other in installed()))
    kept = {item for one in described for item in one.contents["packages"].items()}
    environment = cached.described()
    packages = environment.contents["packages"].items() if environment else [("torch", "")]
    # uv forgets every version of a package. Other environments keep their own links to those files.
    if unneeded := [name for name, version in packages if (name, version) not in kept]:
        with FileLock(cache_folder() / "uv.lock"):
            uv.run("cache", "clean", *unneeded)
    return True


def total_usage() -> int:
    return disk_usage(*(cache_folder() / name for name in ("envs", "uv", "compile", "sandbox")))


def shrink_to(budget: int, free: int = 0) -> list[CachedEnvironment]:
    """Evict until the cache is within the budget and the disk has that much free, or nothing more
    can go.
    """
    evicted = []
    for cached in installed():
        if free_disk(cache_folder()) >= free and total_usage() <= budget:
            break
        if evict(cached):
            evicted.append(cached)
    return evicted


def remove_caches() -> None:
    """Removes only what has a name of our making, since REPROMATRIX_CACHE may name a folder that
    holds the user's work too.
    """
    digest = "[0-9a-f]" * 20
    for root in (cache_folder(), cache_folder() / "sandbox"):
        for folder in root.glob(f"compile/{digest}-*"):
            shutil.rmtree(folder, ignore_errors=True)
        for file in root.glob(f"weights/{digest}.*"):
            file.unlink(missing_ok=True)
    if (cache_folder() / "uv" / "CACHEDIR.TAG").exists():
        shutil.rmtree(cache_folder() / "uv", ignore_errors=True)
