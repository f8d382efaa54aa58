"""The packages of a requirements.txt.

Torch, and whatever goes with one release of it, is left to the matrix.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..config import names
from ..environments.provider import TIED_TO_TORCH
from ..errors import InputError
from ..files import read_text

SIZE_LIMIT = 4 << 20
COMES_WITH_TORCH = re.compile(
    r"torch|(pytorch-)?triton|nvidia-(?!ml-py).*|cuda-(bindings|toolkit|pathfinder)"
)
INCLUDE = re.compile(r"(?:-r|--requirement)[= ]?\s*(.+)")
THIS_PROJECT = re.compile(r"((-e|--editable)[= ]?\s*)?\./?(\[.*\])?")
# Indexes, constraints and the like.
NAMES_NO_PACKAGE = re.compile(r"-[icf]|--(?!editable|requirement)")


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields the lines, with the number of the line on which each begins, and without comments."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        parts.append(re.sub(r"(^|\s)#.*", "", line).strip())
        if not parts[-1].endswith("\\"):
            if joined := " ".join(part.removesuffix("\\") for part in parts).strip():
                yield number - len(parts) + 1, joined
            parts = []


def package_on(line: str) -> str | None:
    """Raises ValueError for a line that names no package of an index."""
    text = re.split(r"\s--(?:hash|config-settings)\b", line)[0]
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        return names.requirement(text)
    name = canonicalize_name(wanted.name)
    if COMES_WITH_TORCH.fullmatch(name) or (wanted.marker and not wanted.marker.evaluate()):
        return None
    wanted.marker = None
    return name if name in TIED_TO_TORCH else names.requirement(str(wanted))


def read_requirements(
    path: Path, say: Callable[[str], None], within: tuple[Path, ...] = ()
) -> list[str]:
    """`within` are the files that include this one."""
    if path.resolve() in within:
        return []
    packages = []
    problems = []
    for number, line in logical_lines(read_text(path, SIZE_LIMIT)):
        if included := INCLUDE.fullmatch(line):
            packages += read_requirements(path.parent / included[1], say, (*within, path.resolve()))
        elif NAMES_NO_PACKAGE.match(line) or THIS_PROJECT.fullmatch(line):
            say(f"{path}:{number}: this line names no package of your index, and is left out.")
        else:
            try:
                packages += filter(None, [package_on(line)])
            except ValueError as error:
                problems.append(
                    f"{path}:{number}: {error} For any other, "
                    "install it yourself and pass --python."
                )
    if problems:
        raise InputError(*problems)
    return list(dict.fromkeys(packages))
