"""Text as editors save it, and files that a kill never leaves half written."""

import contextlib
import fcntl
import importlib.util
import io
import json
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Union

PACKAGE = Path(__file__).resolve().parent.parent
ISA_PROBE_MARKS = ("isa-works", "isa-fails")  # What a probe of a vector ISA leaves in the toolchain folder.


def modules_in(folder: str) -> list[str]:
    """How operator rules, candidates and hosts are found, so that each is one file and no list."""
    return [module.name for module in pkgutil.iter_modules([str(PACKAGE / folder)]) if not module.ispkg]


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def decode_python(data: bytes) -> str:
    """Source may also declare an encoding of its own."""
    try:
        return decode(data)
    except UnicodeError:
        return importlib.util.decode_source(data)


def write_atomically(path: Path, content: Union[str, bytes]) -> None:
    folder = os.path.dirname(path) or "."  # pathlib would take as long as the writing.
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{os.urandom(16).hex()}.tmp")
    try:
        with open(partial, "wb") as file:
            file.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
