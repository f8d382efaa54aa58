"""One command's scratch space. It is made on first use, and cleared away even after a kill."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
from pathlib import Path

from ...core.protocol import Context
from ..files import cache_folder, digest_of


def remove_folder(folder: Path) -> None:
    """Removes a folder, also where an overlay or a script has left folders that their owner may not
    enter or change.
    """
    shutil.rmtree(folder, ignore_errors=True)
    for parent, subfolders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in subfolders):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(runs: Path) -> None:
    for folder in runs.iterdir():
        with contextlib.suppress(OSError), (folder / "use").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for job in folder.glob("work/job-*"):
                Context(str(job)).temporary_link.unlink(missing_ok=True)
            remove_folder(folder)


def copy_files(folder: Path, files: list[Path], target: Path) -> None:
    for path in files:
        # A link could lead back into the home folder.
        if path.resolve().is_relative_to(folder.resolve()):
            copy = target / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


class Scratch:
    def __init__(self, cleanup: contextlib.ExitStack, sandboxed: bool) -> None:
        self.cleanup = cleanup
        self.sandboxed = sandboxed
        self.lock = threading.RLock()
        self.made: Path | None = None

    @property
    def folder(self) -> Path:
        with self.lock:
            if self.made is None:
                runs = cache_folder() / "runs"
                runs.mkdir(parents=True, exist_ok=True)
                remove_abandoned(runs)
                run = Path(tempfile.mkdtemp(dir=runs))
                self.cleanup.callback(remove_folder, run)
                # It gets its name only once it is locked, so that no other run takes it for
                # abandoned.
                fcntl.flock(self.cleanup.enter_context((run / "held").open("w")), fcntl.LOCK_EX)
                (run / "held").rename(run / "use")
                self.made = run / "work"
                (self.made / "shared").mkdir(parents=True)
            return self.made

    def new_folder(self, prefix: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=self.folder))

    def reachable(self, folder: Path, files: list[Path]) -> Path:
        """Where a worker finds these files of a folder. A sandboxed one sees only copies."""
        if not self.sandboxed or folder.is_relative_to(self.folder):
            return folder
        copy = self.folder / f"copy-{digest_of(folder, files)}"
        with self.lock:
            if not copy.exists():
                copy_files(folder, files, copy)
        return copy
