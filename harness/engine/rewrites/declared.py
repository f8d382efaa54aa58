"""What the author of a kernel says about the operands that it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.failures import Refusal
from ...core.flags import DECLARATIONS, DECLARED
from ...core.words import listing


@dataclass(frozen=True)
class Declared:
    in_place: Sequence[str] = ()  # The names of the arguments that it may overwrite.
    contiguous: bool = False
    unbroadcast: bool = False

    def source(self) -> str:
        """As a bundle's model.py has it."""
        given = {name: value for name, value in vars(self).items() if value}
        return f"\n\n{DECLARED} = {given!r}\n" if given else ""


def read_declared(given: object, called: str) -> Declared:
    """Raises Refusal."""
    if given is None:
        return Declared()
    if not isinstance(given, Mapping):
        raise Refusal(f'{called} must be a dict, like {{"in_place": ["x"], "contiguous": True}}')
    for key, value in given.items():
        if key not in DECLARATIONS:
            raise Refusal(f"{called} has the key {key!r}, and its keys are {listing(DECLARATIONS)}")
        if key != "in_place" and not isinstance(value, bool):
            raise Refusal(f"{key} in {called} must be True or False")
    names = given.get("in_place", ())
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise Refusal(f'in_place in {called} must be the names of arguments, like ["x"]')
    return Declared(**{**given, "in_place": list(names)})
