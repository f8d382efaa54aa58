"""The private attributes of a library that acts otherwise while it is compiled, as by skipping a cache."""

from __future__ import annotations

import functools
import re
import types
from typing import Any

from ..core.files import is_installed

ASKS = re.compile(r"is_\w*compiling")


def asks_whether_compiled(method: object) -> bool:
    if not isinstance(method, types.FunctionType):
        return False
    code = method.__code__
    return any(map(ASKS.fullmatch, code.co_names)) and is_installed(code.co_filename)


@functools.lru_cache(maxsize=4096)
def depends_on_compiler(kind: Any) -> bool:
    classes = (base for base in kind.__mro__ if str(base.__module__).partition(".")[0] != "torch")
    return any(asks_whether_compiled(method) for base in classes for method in vars(base).values())


def is_librarys_own(holder: object, path: str) -> bool:
    kind: Any = type(holder)
    name = path.rpartition(".")[2]
    return name.startswith("_") and name.isidentifier() and depends_on_compiler(kind)


def attribute_around(path: str, attributes: set[str]) -> str | None:
    """The one that this path is, or leads into."""
    return next((name for name in attributes if re.search(rf"(^|\(){re.escape(name)}(?!\w)", path)), None)
