"""Unpacking a stranger's zip: never outside its folder, and never past a stated size."""

import contextlib
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ..config.bundle import is_bundle
from ..errors import InputError
from ..files import cache_folder, file_digest

SIZE_LIMIT = 2 << 30
FILE_LIMIT = 10_000


def checked_members(archive: zipfile.ZipFile, name: str) -> dict[PurePosixPath, zipfile.ZipInfo]:
    members = archive.infolist()
    if len(members) > FILE_LIMIT or sum(member.file_size for member in members) > SIZE_LIMIT:
        raise InputError(
            f"{name}: unpacks past the limit of {SIZE_LIMIT >> 30} GiB or {FILE_LIMIT:,} files. "
            "If you trust it, unpack it yourself."
        )
    found = {}
    for member in members:
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if (
            path.is_absolute()
            or ".." in path.parts
            or ":" in (path.parts or [""])[0]
            or stat.S_ISLNK(member.external_attr >> 16)
        ):
            raise InputError(
                f"{name}: its entry {member.filename!r} is a link or leads outside the folder, "
                "so nothing was unpacked."
            )
        if (
            path.parts
            and not member.filename.endswith(("/", "\\"))
            and "__MACOSX" not in path.parts
        ):
            found[path] = member
    return found


def unpack(path: Path) -> Path:
    """Return the folder in the cache that holds the zip's files. zipfile stops at each entry's
    declared size.
    """
    target = cache_folder() / "unpacked" / file_digest(path)[:24]
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        root = Path(scratch, "files")
        root.mkdir()
        try:
            with zipfile.ZipFile(path) as archive:
                for name, member in checked_members(archive, str(path)).items():
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, (root / name).open("wb") as destination:
                        shutil.copyfileobj(source, destination)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
            FileExistsError,
            NotADirectoryError,
            IsADirectoryError,
        ) as error:
            raise InputError(f"{path}: not a zip that can be read: {error}.") from error
        with contextlib.suppress(OSError):  # Another run was quicker.
            root.rename(target)
    return target


def contents(path: Path) -> tuple[dict[Path, str], list[Path]]:
    """The bundles in a zip, with their names; or, where it has none, its scripts."""
    root = unpack(path)
    folders = [
        file.parent
        for file in sorted(root.rglob("model.py"))
        if is_bundle(file.parent) and b"build" in file.read_bytes().replace(b"\0", b"")
    ]
    bundles = {
        folder: path.stem if folder == root else folder.name
        for folder in folders
        if (folder / "input.pt").exists()
    }
    scripts = [
        file
        for file in sorted(root.rglob("*.py"))
        if b"compile" in file.read_bytes().replace(b"\0", b"")
    ]
    if not bundles and not scripts:
        raise InputError(
            f"{path}: holds neither a bundle (model.py and input.pt) nor a script "
            "that compiles something."
        )
    return bundles, [] if bundles else scripts
