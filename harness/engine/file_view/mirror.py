"""A view for machines that allow no mounts: the script runs in a copy of its folder, and Landlock
guards the rest.
"""

from __future__ import annotations

import os
from pathlib import Path

from ...core.protocol import FileAccess
from . import linux
from .copying import Copier, below, entries_of, small_folders

# Devices and shared memory; CUDA names its threads in /proc.
ALWAYS_WRITABLE = (Path("/dev"), Path("/proc"))
# Where these caches lie by default, nothing can be written now.
CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "MPLCONFIGDIR": "matplotlib",
}


def copy_project(project: Path, copy: Path, writable: list[Path], hidden: set[Path]) -> None:
    """The folders above it are there too, as links, so that `../data` can be read."""
    left_out = {*writable, *hidden}
    own = [
        folder for folder in small_folders(project) if not any(map(folder.is_relative_to, left_out))
    ]
    folders = {*own, *project.parents}
    for folder in folders:
        below(copy, folder).mkdir(parents=True, exist_ok=True)
    copier = Copier()
    for folder in (*own, *project.parents):
        for entry in entries_of(folder):
            if entry in folders or entry in hidden:
                continue
            if folder in project.parents or entry in writable:
                below(copy, entry).symlink_to(entry)
            else:
                copier.copy_or_link(entry, below(copy, entry), Path("/"))


def enter(job: Path, copy: Path, access: FileAccess) -> None:
    writable = [Path(path).resolve() for path in access.writable]
    if access.project:
        copy_project(Path(access.project).resolve(), copy, writable, set(map(Path, access.hidden)))
    for name, folder in CACHES.items():
        os.environ.setdefault(name, str(copy.parent / folder))
    linux.forbid_writes_outside([job, *ALWAYS_WRITABLE, *writable])
