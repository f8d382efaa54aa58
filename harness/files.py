"""Reading text as editors save it, and writing files so that a kill never leaves half of one."""

import codecs
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from .errors import InputError

BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
DIGESTED = json.JSONEncoder(sort_keys=True, default=str)


def cache_folder() -> Path:
    return Path(os.environ.get("REPROMATRIX_CACHE") or platformdirs.user_cache_dir("repromatrix")).absolute()


def decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 10:,} KiB.")
    return decode(data, str(path))


def write_atomically(path: Path, content: str | bytes) -> None:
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


def to_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, to_json(value) + "\n")


def read_json_with_bytes(path: Path) -> tuple[dict[str, Any] | None, bytes]:
    try:
        data = path.read_bytes()
        value = json.loads(data)
    except (OSError, ValueError, RecursionError):
        return None, b""
    return value if isinstance(value, dict) else None, data


def read_json(path: Path) -> dict[str, Any] | None:
    """None where the file is absent or damaged."""
    return read_json_with_bytes(path)[0]


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(DIGESTED.encode(parts).encode()).hexdigest()[:20]


def checksum(text: str) -> str:
    """What `digest_of` gives for the value that `to_json` made this text of."""
    return hashlib.sha256(f"[{text}]".encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """Of the content. That of a large file is remembered until the file changes."""
    status = path.stat()
    memo = None
    if status.st_size > 16 << 20:
        identity = digest_of(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        memo = cache_folder() / "digests" / identity
        if known := read_json(memo):
            return str(known["sha256"])
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if memo:
        write_json(memo, {"sha256": digest.hexdigest()})
    return digest.hexdigest()
