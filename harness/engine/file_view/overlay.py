"""A view made of overlay mounts: every path is as it was, and whatever is written goes into the
job's folder.

The view starts as a read-only copy of the whole mount tree, and overlays are laid on that. So
wherever one cannot be mounted, writing fails, and the user's files are still safe.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from ...core.protocol import FileAccess
from . import linux
from .copying import LARGE_FOLDER, Copier, below, entries_of, is_folder, small_folders

KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
SERVICES = Path("/run")  # It holds sockets, to which nobody can connect through an overlay.
SHARED_MEMORY = Path("/dev/shm")
MOST_OVERLAYS = 200


def with_parents(paths: Iterable[Path]) -> set[Path]:
    return {folder for path in paths for folder in (path, *path.parents)}


def copy_permissions(folder: Path, copy: Path) -> None:
    """Only root can give it another owner."""
    with contextlib.suppress(OSError):
        status = folder.stat()
        copy.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.chown(copy, status.st_uid, status.st_gid)


def entries_of_other_owners(project: Path) -> list[Path]:
    """Returns the entries that the user may write to, although they belong to another user or
    group.
    """
    found = []
    for folder in small_folders(project):
        for entry in entries_of(folder, LARGE_FOLDER):
            with contextlib.suppress(OSError):
                status = entry.lstat()
                is_own = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
                if not is_own and os.access(entry, os.W_OK):
                    found.append(entry)
    return found


class OverlayView:
    def __init__(
        self, job: Path, view: Path, access: FileAccess, follows_automounts: bool = False
    ) -> None:
        """What is mounted later gets no overlay, so following automounts needs Landlock to refuse
        writes there.
        """
        self.automounts = linux.automounts() if follows_automounts else []
        self.job = job
        self.access = access
        self.originals = view / "originals"
        self.root = view / "root"
        self.on_disk = view / "disk"
        self.in_memory = view / "memory"
        self.hidden = set(map(Path, access.hidden))
        self.copier = Copier()
        self.layers = 0
        self.in_user_namespace = False
        self.mounts: dict[Path, bool] = {}

        # In a user namespace, an overlay cannot copy what another user or group owns, nor anything
        # below it.
        # So the likely places are copied beforehand.
        projects = [Path(access.project).resolve()] if access.project else []
        places = [*projects, *(Path(path).resolve() for path in access.likely_places)]
        foreign = [entry for project in projects for entry in entries_of_other_owners(project)]
        self.prepared = with_parents(path for path in (*places, *foreign) if os.path.lexists(path))

    def enter(self) -> None:
        for folder in (self.originals, self.root, self.on_disk, self.in_memory):
            folder.mkdir(parents=True)
        self.in_user_namespace = linux.enter_mount_namespace(receives_mounts=bool(self.automounts))
        self.mounts = linux.mount_points()
        linux.bind(Path("/"), self.originals)
        linux.make_read_only(self.originals)
        linux.bind(self.originals, self.root)
        linux.mount("tmpfs", self.in_memory)
        # NFS, or a container's own overlay, cannot hold an upper layer.
        if not self.can_overlay(self.on_disk):
            self.on_disk = self.in_memory
            if not self.can_overlay(self.in_memory):
                raise OSError("the kernel mounts no overlay")

        self.cover(Path("/"), writable=self.mounts.get(Path("/"), True))
        for folder in filter(Path.is_dir, KERNEL_FOLDERS):
            linux.bind(folder, below(self.root, folder))
        if is_folder(SHARED_MEMORY):
            self.mount_overlay(SHARED_MEMORY, self.in_memory)
        self.bind_exceptions()
        linux.change_root(self.root)
        if self.automounts:
            linux.forbid_writes_outside(self.beside_automounts())
        if self.in_user_namespace and os.geteuid() != 0:
            linux.drop_capabilities()

    def beside_automounts(self) -> list[Path]:
        """All of the view but the folders in which a new mount may appear.

        What is mounted there now has an overlay.
        """
        arrivals = self.automounts
        above = with_parents(arrivals)
        beside = [
            entry
            for folder in above - set(arrivals)
            for entry in entries_of(folder)
            if entry not in above
        ]
        mounted = [
            place
            for place, is_writable in self.mounts.items()
            if is_writable and place not in above
        ]
        allowed = [*beside, *mounted, *map(Path, self.access.writable)]
        return [path for path in allowed if os.path.exists(path) and not path.is_symlink()]

    def bind_exceptions(self) -> None:
        for path in (Path(name).resolve() for name in self.access.read_only):
            linux.bind(below(self.originals, path), below(self.root, path))
        for path in sorted(Path(name).resolve() for name in self.access.writable):
            linux.bind(path, below(self.root, path))
        linux.bind(self.job, below(self.root, self.job), recursive=False)
        linux.bind(self.originals, below(self.root, self.originals))

    def can_overlay(self, storage: Path) -> bool:
        trial = self.new_layer(storage)
        (trial / "lower").mkdir()
        return self.mount_layer(trial, trial / "lower", trial / "lower")

    def new_layer(self, storage: Path) -> Path:
        self.layers += 1
        layer = storage / str(self.layers)
        (layer / "upper").mkdir(parents=True)
        (layer / "work").mkdir()
        return layer

    def mount_layer(self, layer: Path, lower: Path, target: Path) -> bool:
        # `volatile` spares a sync of the whole disk when the job ends.
        options = "volatile,userxattr" if self.in_user_namespace else "volatile,redirect_dir=on"
        with contextlib.ExitStack() as handles, contextlib.suppress(OSError):
            for name, folder in (
                ("lowerdir", lower),
                ("upperdir", layer / "upper"),
                ("workdir", layer / "work"),
            ):
                # A path could hold the commas and colons that part options.
                handle = os.open(folder, os.O_PATH)
                handles.callback(os.close, handle)
                options += f",{name}=/proc/self/fd/{handle}"
            linux.mount("overlay", target, options)
            return True
        return False

    def mount_overlay(self, folder: Path, storage: Path) -> bool:
        layer = self.new_layer(storage)
        copy_permissions(folder, layer / "upper")
        self.copy_prepared(folder, layer / "upper")
        return self.mount_layer(layer, below(self.originals, folder), below(self.root, folder))

    def copy_prepared(self, folder: Path, upper: Path) -> None:
        needed = with_parents(path.parent for path in self.hidden) | (
            self.prepared if self.in_user_namespace else set()
        )
        for path in sorted(path for path in needed | self.hidden if folder in path.parents):
            target = upper / path.relative_to(folder)
            if path in self.hidden:
                with contextlib.suppress(OSError):
                    # To an overlay, this says that the file was deleted.
                    os.mknod(target, stat.S_IFCHR, 0)
            elif not self.hidden.isdisjoint(path.parents):
                continue
            elif is_folder(path):
                target.mkdir()
                copy_permissions(path, target)
            else:
                self.copier.copy_if_small(path, target)

    def mounts_in(self, folder: Path) -> list[Path]:
        """The outermost ones."""
        inside = {place for place in self.mounts if folder in place.parents}
        return sorted(place for place in inside if inside.isdisjoint(place.parents))

    def cover(self, folder: Path, writable: bool) -> None:
        """Make all at and below a folder writable in the view that is so in reality."""
        if folder in KERNEL_FOLDERS:
            return
        inner = self.mounts_in(folder)
        if not writable or folder == SERVICES:
            for place in inner:
                self.cover(place, self.mounts[place])
        elif inner and self.in_user_namespace:
            self.cover_entry_by_entry(folder)
        elif is_folder(folder):
            self.mount_overlay(folder, self.on_disk)
            for place in inner:  # The overlay hides them.
                with contextlib.suppress(OSError):
                    linux.bind(below(self.originals, place), below(self.root, place))
                    self.cover(place, self.mounts[place])

    def cover_entry_by_entry(self, folder: Path) -> None:
        """In a user namespace, no overlay may hide a mount.

        So a folder that holds one is built anew.
        """
        entries = sorted(
            set(entries_of(folder)) - self.hidden, key=lambda entry: entry not in self.prepared
        )
        subfolders = [entry for entry in entries if is_folder(entry)][:MOST_OVERLAYS]
        if os.access(folder, os.W_OK):
            rebuilt = self.new_layer(self.on_disk) / "upper"
            for entry in entries:
                if entry in subfolders:
                    (rebuilt / entry.name).mkdir()
                else:
                    self.copier.copy_or_link(entry, rebuilt / entry.name, self.originals)
            linux.bind(rebuilt, below(self.root, folder))
            for entry in subfolders:
                # Another process has deleted it, as is common in /tmp.
                with contextlib.suppress(FileNotFoundError):
                    linux.bind(below(self.originals, entry), below(self.root, entry))
        for entry in subfolders:
            self.cover(entry, self.mounts.get(entry, True))
