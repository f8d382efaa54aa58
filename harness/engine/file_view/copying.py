"""Copying as much of a folder as can be copied at once.

The rest is linked, and copied only if it is written to.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

# Together these keep the start of a job within a fraction of a second, whatever lies beside its
# script.
MOST_ENTRIES = 2_000
# Entries. More than a project has of its own code or checkpoints, so it is data.
LARGE_FOLDER = 500
LARGE_FILE = 1 << 20
MOST_BYTES = 32 << 20


def entries_of(folder: Path, most: int | None = None) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in itertools.islice(entries, most))
    except OSError:
        return []


def is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def small_folders(project: Path) -> Iterator[Path]:
    """The project and the folders in it, nearest first, as far as the limits go.

    Tools' own folders are left out.
    """
    waiting = collections.deque([project])
    room = MOST_ENTRIES
    while waiting and room > 0:
        folder = waiting.popleft()
        entries = entries_of(folder, LARGE_FOLDER + 1)
        room -= len(entries)
        is_virtualenv = folder / "pyvenv.cfg" in entries
        if folder == project or not (len(entries) > LARGE_FOLDER or is_virtualenv):
            yield folder
            waiting.extend(entry for entry in entries if is_folder(entry) and entry.name != ".git")


def below(root: Path, path: Path) -> Path:
    """Where an absolute path lies in a tree that stands for the whole file system."""
    return root / path.relative_to("/")


class Copier:
    def __init__(self) -> None:
        self.room = MOST_BYTES

    def copy_if_small(self, source: Path, target: Path) -> bool:
        with contextlib.suppress(OSError):
            size = source.lstat().st_size
            if source.is_file() and not source.is_symlink() and size <= min(LARGE_FILE, self.room):
                shutil.copy2(source, target)
                self.room -= size
                return True
        return False

    def copy_or_link(self, source: Path, target: Path, originals: Path) -> None:
        """`originals` is the tree into which links lead.

        It must be one that cannot be written to.
        """
        if os.path.islink(source):
            target.symlink_to(os.readlink(source))
        elif not self.copy_if_small(source, target):
            target.symlink_to(below(originals, source))
