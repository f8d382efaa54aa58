"""The private attributes of a library that acts otherwise while it is compiled, as by skipping a
cache.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

from ...core.files import is_installed
from .walk import Slot

ASKS = re.compile(rb"\bis_\w*compiling\(")


def packages_by_attribute(slots: list[Slot]) -> dict[str, str]:
    """For the path of each private attribute, the package of the object that has it."""
    names = ((slot, slot.path.rpartition(".")[2]) for slot in slots)
    private = (slot for slot, name in names if name.startswith("_") and name.isidentifier())
    return {slot.path: str(type(slot.holder).__module__).partition(".")[0] for slot in private}


def asks_whether_compiled(package: str) -> bool:
    """Whether it is an installed library that does so anywhere."""
    modules = (
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package != "torch"
    )
    files = (str(getattr(module, "__file__", "")) for module in modules)
    sources = (Path(file) for file in files if file.endswith(".py") and is_installed(file))
    return any(source.is_file() and ASKS.search(source.read_bytes()) for source in sources)


def attribute_around(path: str, attributes: dict[str, str]) -> str | None:
    """The one that this path is, or leads into."""
    return next(
        (
            name
            for name in attributes
            if name in path and re.search(rf"{re.escape(name)}(?!\w)", path)
        ),
        None,
    )
