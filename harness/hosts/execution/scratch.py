"""One command's scratch space. It is made on first use, and cleared away even after a kill."""

import contextlib
import fcntl
import shutil
import tempfile
import threading
from pathlib import Path

from ...files import cache_folder, digest_of


def remove_abandoned(runs: Path) -> None:
    for folder in runs.iterdir():
        with contextlib.suppress(OSError), (folder / "use").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)


class Scratch:
    def __init__(self, cleanup: contextlib.ExitStack, sandboxed: bool) -> None:
        self.cleanup, self.sandboxed = cleanup, sandboxed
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
                self.cleanup.callback(shutil.rmtree, run, ignore_errors=True)
                # It gets its name only once it is locked, so that no other run takes it for abandoned.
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
            for path in [] if copy.exists() else files:
                if path.resolve().is_relative_to(folder.resolve()):  # A link could lead back into the home folder.
                    (copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy / path.relative_to(folder))
        return copy
