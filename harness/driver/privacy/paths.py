"""Keeping paths, user names and host names out of all that may be published."""

import contextlib
import functools
import getpass
import re
import socket
import tempfile
from pathlib import Path
from typing import Any

from ..files import cache_folder

# These identify nobody, and also occur as ordinary words in tracebacks and code.
GENERIC = {
    "root",
    "user",
    "admin",
    "ubuntu",
    "debian",
    "runner",
    "localhost",
    "linux",
    "test",
    "main",
    "host",
    "docker",
    "torch",
    "python",
    "model",
    "default",
    "cuda",
    "build",
    "worker",
    "node",
    "compute",
    "eager",
    "input",
    "data",
}
NO_TEXT = {int, float, bool, type(None)}
NOT_IN_PATH = r"""\s"'`:,;()<>|"""
START = r"(?:(?<![\w./~-])|(?<=-[IL]))"  # Of a path, which may follow a C++ compiler's option.
CODE_SUFFIXES = (".py", ".ipynb", ".cpp", ".cu", ".h", ".so")
# The system's folders, and a job's own, are alike on all machines.
OTHER_PATH = re.compile(
    rf"(?:{START}(?<![>*)\]])(?!/(?:usr|lib|lib64|bin|dev|proc|sys)/)|{START}~|<cache>/view)"
    rf"(?:/[^/{NOT_IN_PATH}]+){{2,}}|{START}~/[^/{NOT_IN_PATH}]+"
)
# Its path may hold spaces.
FRAME = re.compile(r'(?<=File ")(?:~|<cache>/view)?/[^"\n]+(?=", line )')


def without_folders(path: re.Match[str]) -> str:
    """A folder's name may be a customer's or a project's. So may a file's, unless it is code."""
    name = path[0].rpartition("/")[2]
    return f".../{name}" if name.endswith(CODE_SUFFIXES) else "<path>"


@functools.cache
def rules(with_names: bool) -> list[tuple[re.Pattern[str], str]]:
    def folder(path: Path | str) -> str:
        return rf"{START}{re.escape(str(path))}(?![\w.-])"

    found = [(rf"{START}/[^{NOT_IN_PATH}]*/(site|dist)-packages/", r"<site-packages>/")]
    found.append(
        (
            rf"{folder(cache_folder())}/(runs/\w+/work/[\w-]+|(sandbox/)?(imports|compile)/[\w-]+)",
            "<cache>",
        )
    )
    for path, stand_in in ((cache_folder(), "<cache>"), (Path.cwd(), "."), (Path.home(), "~")):
        if len(path.parts) > 1 and str(path) != tempfile.gettempdir():
            found.append((folder(path), stand_in))
    found += [
        (rf"{START}/(home|Users)/[^/{NOT_IN_PATH}]+", "~"),
        (r"\btorchinductor_[\w.-]+(?=/)", "torchinductor"),
    ]
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with contextlib.suppress(OSError, KeyError):
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if len(name) > 2 and name.lower() not in GENERIC:
            word = rf"(?<![\w-]){re.escape(name)}(?![\w-])"
            found.append((word if with_names else rf"(?<=[/@]){word}", stand_in))
    return [(re.compile(pattern), stand_in) for pattern, stand_in in found]


def scrub(text: str, code: bool = False) -> str:
    """In code a name is replaced only within a path or an address, since it may also be an
    identifier.
    """
    for pattern, stand_in in rules(not code):
        text = pattern.sub(stand_in, text)
    return text if code else OTHER_PATH.sub(without_folders, FRAME.sub(without_folders, text))


def scrub_values(value: object, key: str = "") -> Any:
    """Scrub the free text in stored data."""
    if isinstance(value, dict):
        return {
            name: item if type(item) in NO_TEXT else scrub_values(item, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [item if type(item) in NO_TEXT else scrub_values(item, key) for item in value]
    if isinstance(value, str) and (
        "/" in value or key in ("message", "traceback", "log", "reason", "eager", "compiled")
    ):
        return scrub(value, code=key in ("script", "for_gpu", "code", "kernel"))
    return value
