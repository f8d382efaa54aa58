"""What a copy of a call has in place of an object that cannot be copied, such as an iterator over a
file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from ...core.failures import CannotRepeat

PROTOCOLS = (
    "__getattr__",
    "__setattr__",
    "__delattr__",
    "__call__",
    "__iter__",
    "__next__",
    "__len__",
    "__contains__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
    "__enter__",
    "__exit__",
    "__int__",
    "__float__",
    "__index__",
    "__repr__",
    "__iadd__",
    "__reduce_ex__",
)


def name_of_type(kind: type) -> str:
    package = kind.__module__.partition(".")[0].lstrip("_")
    return kind.__name__ if package in ("builtins", "main__") else f"{kind.__name__} of {package}"


class Uncopied:
    """A call may hold it and ask for its type.

    Any other use ends the repetition, before the original is touched.
    """

    __slots__ = ("kind", "uses")

    def __init__(self, kind: type, uses: list[str]) -> None:
        """Each use is added to `uses`, since the program may catch the exception."""
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "uses", uses)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return kind_of(self)

    def __bool__(self) -> bool:
        if hasattr(kind_of(self), "__bool__") or hasattr(kind_of(self), "__len__"):
            refuse_use(self)
        return True


def kind_of(value: object) -> type:
    kind: type = object.__getattribute__(value, "kind")
    return kind


def refuse_use(value: Uncopied, *details: object, **options: object) -> NoReturn:
    reason = f"it uses a {name_of_type(kind_of(value))}, which cannot be copied"
    object.__getattribute__(value, "uses").append(reason)
    raise CannotRepeat(reason)


def refuse_in(protocols: tuple[str, ...], refusal: Callable[..., NoReturn]) -> None:
    for name in protocols:
        setattr(Uncopied, name, refusal)


refuse_in(PROTOCOLS, refuse_use)
