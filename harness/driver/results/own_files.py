"""Writing reports and scripts without ever replacing what someone else wrote.

Each file that we write leaves a receipt, named after its path and its contents. A file without one
is another's, or has been edited since.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ...core.files import locked, write_atomically
from ..errors import InputError
from ..files import digest_of, file_digest


def contents_of(path: Path) -> str:
    if not path.is_dir():
        return file_digest(path)
    files = (
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    )
    return digest_of([(file.relative_to(path), file_digest(file)) for file in files])


def alternative(path: Path, number: int) -> Path:
    """issue.md, then issue.new.md, issue.new2.md and so on."""
    if number == 0:
        return path
    return path.with_name(f"{path.stem}.new{number if number > 1 else ''}{path.suffix}")


class OwnFiles:
    def __init__(self, results: Path, say: Callable[[str], None]) -> None:
        self.results = results
        self.say = say
        self.receipts = results / ".repromatrix" / "written"

    def receipt(self, path: Path, contents: str) -> Path:
        """A receipt is named by the path within the results, so that they can be moved."""
        return self.receipts / digest_of(os.path.relpath(path, self.results), contents)

    def may_replace(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            return False
        is_empty = path.is_file() and path.stat().st_size == 0
        return is_empty or self.receipt(path, contents_of(path)).exists()

    def place_for(self, path: Path) -> Path:
        """The path itself, or a name beside it if that holds someone else's text."""
        return next(
            filter(self.may_replace, (alternative(path, number) for number in itertools.count()))
        )

    def require_free(self, path: Path) -> None:
        """It is for a file that the user has named, since another name would not be what they asked
        for.
        """
        if not self.may_replace(path):
            raise InputError(
                f"{path} exists already, and repromatrix did not write it as it now is. "
                "Remove it, or choose another name."
            )

    def remove(self, path: Path) -> None:
        """Removes a path only if it is ours, as we wrote it."""
        with contextlib.suppress(FileNotFoundError):  # Another run may be removing it too.
            if (
                os.path.lexists(path)
                and not path.is_symlink()
                and self.receipt(path, contents_of(path)).exists()
            ):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def claim(self, path: Path) -> None:
        """It is for a folder that we have just filled."""
        if path.exists():
            write_atomically(self.receipt(path, contents_of(path)), b"")

    def write(self, path: Path, content: str | bytes) -> Path:
        """Returns where it was written."""
        data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
        self.receipts.mkdir(parents=True, exist_ok=True)
        # Another run may be between replacing a file and its receipt.
        with locked(self.receipts / "lock"):
            place = self.place_for(path)
            old = self.receipt(place, contents_of(place)) if place.is_file() else None
            new = self.receipt(place, hashlib.sha256(data).hexdigest())
            new.touch()  # First, so that a kill leaves no file of ours without one.
            write_atomically(place, data)
            if old and old != new:
                old.unlink(missing_ok=True)
        if place != path:
            self.say(
                f"{path} holds text that repromatrix did not write, so it was left alone. "
                f"The new one is {place}."
            )
        return place
