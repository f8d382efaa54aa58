"""A job's private view of the files: it starts from them as they are, sees its own writes, and
changes nothing.

The kernel enforces this, so it holds for C++ and child processes too. It guards against accidents,
not attacks.
"""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

from ...core.failures import UnprotectedFiles
from ...core.protocol import Context, FileAccess
from . import downloads, linux, mirror, python_guard
from .copying import below
from .overlay import OverlayView

NO_PROTECTION = (
    "the script was not run, because nothing here could keep it from changing your files: "
    "this system allows neither "
    "overlay mounts nor Landlock. If it may write to them, pass --allow-write /"
)


@functools.cache
def overlays_work() -> bool:
    """Tried in a child, since a process that fails half way cannot leave its new namespace."""
    job = Path(tempfile.mkdtemp(dir=os.getcwd()))  # It goes with the parent's folder.
    child = os.fork()
    if child == 0:
        status = 1
        try:
            OverlayView(job, job / "view", FileAccess()).enter()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def landlock_works() -> bool:
    """Its first version refuses every rename between folders, and Triton writes each file of its
    cache by one.
    """
    try:
        return linux.landlock_version() >= 2
    except OSError:
        return False


def enter(context: Context) -> None:
    """Enters the private view for the rest of this process, which must have only one thread."""
    access = context.files
    if access is None:
        return
    job = Path(context.folder).resolve()
    downloads.provide(context, access.downloads)
    if overlays_work():
        view = OverlayView(
            job, job / context.view.name, access, follows_automounts=landlock_works()
        )
        view.enter()
    elif landlock_works():
        mirror.enter(job, copy_of_files(context), access)
    elif access.project:
        raise UnprotectedFiles(NO_PROTECTION)
    else:
        python_guard.forbid_writes_outside([job, *map(Path, access.writable)])


def copy_of_files(context: Context) -> Path:
    return context.view.resolve() / "copy"


def path_in_view(context: Context, path: str) -> str:
    """Where the job finds its script."""
    copy = copy_of_files(context)
    if not copy.exists():
        return path
    return str(below(copy, Path(path).parent.resolve()) / Path(path).name)


class Originals:
    """Leads from a path in the view back to the user's own file."""

    def __init__(self, context: Context) -> None:
        self.copy = str(copy_of_files(context))
        mounted = context.view.resolve() / "originals"
        self.mounted = str(mounted) if mounted.exists() else ""

    def name(self, path: str) -> str:
        return path.removeprefix(self.copy) or "/"

    def readable_at(self, name: str) -> str:
        return self.mounted + name
