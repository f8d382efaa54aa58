"""Noting all that a script takes from outside, so that a verdict is reused only while none of it
has changed.

Each line is written at once, since the process may die. What cannot be followed is noted as
unknown.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...core.files import PACKAGE, is_installed, is_standard, stamp
from ...core.jobs import ProgramSpec, Read
from ...core.protocol import Context
from ...core.serial import to_json
from ..file_view import Originals

SYSTEM = ("/proc/", "/sys/", "/dev/", f"{PACKAGE}/")
SHARED_MEMORY = "/dev/shm/"  # It holds ordinary files.
TORCHS_OWN = (
    "torch",
    "functorch",
    "torchgen",
    "triton",
    "sympy",
    "numpy",
    __name__.partition(".")[0],
)
# Other native code may open files unseen.
READ_THROUGH_PYTHON = (*TORCHS_OWN, "yaml", "markupsafe")
OUTSIDE = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "socket.connect",
    "sqlite3.connect",
)


HEARD = frozenset({"open", "os.listdir", "os.scandir", "import", "ctypes.dlopen", *OUTSIDE})


def asker(frame: Any) -> str:
    """The package on whose behalf the standard library acts."""
    while frame and (is_standard(frame.f_code.co_filename) or frame.f_globals is globals()):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""


def is_remote(event: str, details: tuple[Any, ...]) -> bool:
    """Whether it connects by an address, as torch.hub does, and not by a path, as a DataLoader
    does.
    """
    return event == "socket.connect" and isinstance(details[1], tuple)


def follow_bundle(program: ProgramSpec, context: Context) -> ReadLog:
    reads = ReadLog(context, [program.folder, os.path.dirname(program.weights_cache or "")])
    reads.start()
    reads.follow_torch(sys.modules["torch"])
    return reads


class ReadLog:
    def __init__(self, context: Context, covered: Iterable[str | None] = ()) -> None:
        """`covered` are paths whose contents are part of the cell's key already."""
        self.file = os.open(context.path("reads"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        caches = (
            os.environ.get(name) for name in ("TORCHINDUCTOR_CACHE_DIR", "REPROMATRIX_TOOLCHAIN")
        )
        own = (context.folder, context.temporary_folder, context.shared, *caches, *covered)
        self.ignored = tuple(f"{folder}/" for folder in own if folder)
        self.downloads = f"{context.downloads}/"
        self.is_listening = False
        self.originals = Originals(context)
        self.seen: set[tuple[str, str]] = set()
        self.inside = threading.local()
        self.is_on = False
        variables = type(os.environ)
        self.patches: list[tuple[Any, str, Any, Any]] = [
            (os, name, getattr(os, name), self.looking(getattr(os, name)))
            for name in ("stat", "lstat", "access")
        ]
        self.patches.append(
            (variables, "__getitem__", variables.__getitem__, self.asking(variables.__getitem__))
        )

    def start(self) -> None:
        self.is_listening = True
        sys.addaudithook(self.hear)
        self.patch(True)

    def stop(self) -> None:
        self.is_listening = False
        self.patch(False)

    def follow_torch(self, torch: Any) -> None:
        """These map a file into memory from C++, unheard."""
        for owner in (torch, torch.UntypedStorage):
            real = owner.from_file
            ours = self.mapping(real) if owner is torch else staticmethod(self.mapping(real))
            self.patches.append(
                (owner, "from_file", real if owner is torch else staticmethod(real), ours)
            )
        self.patch(True)

    def mapping(self, real: Callable[..., object]) -> Callable[..., Any]:
        def from_file(filename: object, *args: object, **kwargs: object) -> object:
            self.note_path("file", filename)
            return real(filename, *args, **kwargs)

        return from_file

    def patch(self, on: bool) -> None:
        self.is_on = on
        for owner, name, real, ours in self.patches:
            setattr(owner, name, ours if on else real)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Dynamo would trace into our functions. Eager has made the same call by then."""
        was_on = self.is_on
        self.patch(False)
        try:
            yield
        finally:
            self.patch(was_on)

    def note(self, kind: Any, name: str) -> None:
        if (kind, name) not in self.seen:
            self.seen.add((kind, name))
            is_path = kind in ("file", "listing", "scan")
            read = Read(
                kind, name, stamp(self.originals.readable_at(name), kind) if is_path else ""
            )
            os.write(self.file, json.dumps(to_json(read)).encode() + b"\n")

    def note_path(self, kind: str, given: object) -> None:
        if not isinstance(given, (str, bytes, os.PathLike)) or getattr(self.inside, "now", False):
            return
        path = self.originals.name(os.path.abspath(os.fsdecode(given)))
        if path.startswith(self.downloads):
            path = self.behind_link(path)
        is_systems = f"{path}/".startswith(SYSTEM) and not f"{path}/".startswith(SHARED_MEMORY)
        if (
            is_systems
            or f"{path}/".startswith(self.ignored)
            or is_standard(path)
            or (kind, path) in self.seen
        ):
            return
        if is_installed(path) and asker(sys._getframe()) in TORCHS_OWN:
            return  # The build's own identity covers torch, and what it imports.
        if "/__pycache__/" in path and path.endswith(".pyc"):
            path = importlib.util.source_from_cache(path)
        self.inside.now = True
        try:
            self.note(kind, path)
        finally:
            self.inside.now = False

    def behind_link(self, path: str) -> str:
        self.inside.now = True
        try:
            return os.path.realpath(path)
        finally:
            self.inside.now = False

    def looking(self, real: Callable[..., object]) -> Callable[..., object]:
        def look(path: object, *args: object, **kwargs: object) -> object:
            self.note_path("file", path)
            return real(path, *args, **kwargs)

        for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            supporting.update([look] if real in supporting else [])
        return look

    def asking(self, real: Callable[..., object]) -> Callable[..., object]:
        def ask(variables: object, name: object) -> object:
            frame: Any = sys._getframe(1)
            while frame and frame.f_globals.get("__name__") in (
                "os",
                "collections.abc",
                "_collections_abc",
            ):
                frame = frame.f_back
            by_library = (
                frame is None or is_standard(frame.f_code.co_filename) or asker(frame) in TORCHS_OWN
            )
            if isinstance(name, str) and not by_library:
                self.note("variable", name)
            return real(variables, name)

        return ask

    def hear_open(self, path: str | bytes | os.PathLike[str], flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):  # What it reads there later is its own.
            self.seen.add(("file", self.originals.name(os.path.abspath(os.fsdecode(path)))))
        elif not flags & os.O_WRONLY:
            self.note_path("file", path)

    def hear_listing(self, kind: str, folder: object, caller: types.FrameType) -> None:
        is_import = caller.f_code.co_filename.startswith("<frozen importlib")
        # Torch looks through sys.path for packages that offer a backend.
        is_search_for_backends = folder in sys.path and asker(caller) in TORCHS_OWN
        if not is_import and not is_search_for_backends:
            self.note_path(kind, folder or ".")

    def hear(self, event: str, details: tuple[Any, ...]) -> None:
        if self.is_listening and event in HEARD:
            self.hear_event(event, details, sys._getframe(1))

    def hear_event(self, event: str, details: tuple[Any, ...], caller: types.FrameType) -> None:
        if event == "open" and isinstance(details[0], (str, bytes, os.PathLike)):
            self.hear_open(details[0], details[2])
        elif event in ("os.listdir", "os.scandir"):
            # Glob and os.walk ask only for names and kinds. The user's own loop may ask for sizes
            # and times too.
            asks_for_more = event == "os.scandir" and not is_standard(caller.f_code.co_filename)
            self.hear_listing("scan" if asks_for_more else "listing", details[0], caller)
        elif event == "import":
            self.hear_import(*details[:2])
        elif event == "ctypes.dlopen" and os.sep in str(details[0]):
            self.note_path("file", details[0])
        elif event in OUTSIDE and (is_remote(event, details) or asker(caller) not in TORCHS_OWN):
            self.note("unknown", f"it uses {event}")

    def hear_import(self, module: str, native: str | None) -> None:
        package = module.partition(".")[0]
        if package in READ_THROUGH_PYTHON or asker(sys._getframe()) in TORCHS_OWN:
            return
        if native and not is_standard(native):
            self.note("unknown", f"it loads the native code of {package}")
        # A new file there could take the module's place.
        for folder in sys.path if module == package else ():
            self.note_path("file", os.path.join(folder, package))
            self.note_path("file", os.path.join(folder, f"{package}.py"))
