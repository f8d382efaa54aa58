"""Which Python an environment is built with. A requirement named `python` narrows the choice."""

import contextlib
import platform
import sys
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import MachineError
from . import uv

# The Python minor versions under which each release can compile, by the first release that they
# apply to.
PYTHONS = {(2, 4): (9, 12), (2, 6): (9, 13), (2, 9): (10, 13), (2, 10): (10, 14), (2, 15): (11, 14)}
PREFERRED_MINOR = 12  # It works with every release.
PATCH_NUMBERS = range(40)


def is_python(requirement: str) -> bool:
    return Requirement(requirement).name.lower() == "python"


def wanted_pythons(requirements: Sequence[str]) -> SpecifierSet:
    return SpecifierSet(
        ",".join(str(Requirement(text).specifier) for text in requirements if is_python(text))
    )


def supported_minors(version: Version) -> range:
    oldest, newest = PYTHONS[max(first for first in PYTHONS if first <= version.release[:2])]
    return range(oldest, newest + 1)


def own_python_will_do(version: Version, wanted: SpecifierSet) -> bool:
    return sys.version_info.minor in supported_minors(version) and wanted.contains(
        platform.python_version(), True
    )


def find_python(version: Version, wanted: SpecifierSet) -> str:
    """The path of an interpreter, or a request for one that uv then downloads."""
    if own_python_will_do(version, wanted):
        return sys.executable
    supported = supported_minors(version)
    minors = [
        minor
        for minor in supported
        if any(f"3.{minor}.{patch}" in wanted for patch in PATCH_NUMBERS)
    ]
    if not minors:
        raise MachineError(
            f"it runs on Python 3.{supported[0]} to 3.{supported[-1]}, and the repro needs {wanted}"
        )
    with contextlib.suppress(MachineError):
        request = wanted & f">=3.{supported[0]},<3.{supported[-1] + 1}"
        return uv.run("python", "find", "--system", "--no-project", str(request))
    minor = min(minors, key=lambda minor: abs(minor - PREFERRED_MINOR))
    return str(wanted & f"==3.{minor}.*")
