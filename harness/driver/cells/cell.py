"""One combination of a bundle, a release, a device, a dtype and a flag set."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Protocol

from ...core import devices
from ...core.flags import Settings
from ...core.variants import Variation
from ..config import names
from ..config.bundle import Bundle
from ..config.flags import overlay
from ..config.schema import Filter
from ..environments.releases import Release
from ..privacy.concealing import public_argument


class Coordinates(Protocol):
    @property
    def repro(self) -> str: ...
    @property
    def env(self) -> str: ...
    @property
    def torch(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def flags(self) -> str: ...


@dataclass(frozen=True)
class Cell:
    bundle: Bundle
    release: Release
    device: str
    dtype: str
    flags: str
    flag_set: Settings
    variation: Variation | None = None
    # They stay with any stripped or smaller bundle that is made from it.
    scripts_requirements: tuple[str, ...] = ()

    @property
    def repro(self) -> str:
        return self.bundle.name

    @property
    def env(self) -> str:
        return self.release.name

    @property
    def torch(self) -> str:
        return self.release.version

    @property
    def id(self) -> str:
        return f"{self.repro}/{self.env}/{self.device}/{self.dtype}/{self.flags}"

    @property
    def combination(self) -> tuple[str, str, str]:
        return self.device, self.dtype, self.flags

    @property
    def settings(self) -> Settings:
        return overlay(self.bundle.meta.settings, self.flag_set)

    @property
    def requirements(self) -> tuple[str, ...]:
        """A script's bundle runs where the script does, so that the two share an environment and
        its kernels.
        """
        own = (self.bundle.script or self.bundle.meta).requirements
        needed = (self.scripts_requirements or own) if own else ()
        return (*needed, *devices.packages(self.device))

    def with_settings(self, settings: Settings) -> "Cell":
        """The cell with exactly these settings, and none of the bundle's own."""
        meta = self.bundle.meta.model_copy(update={"settings": {}})
        return replace(self, bundle=replace(self.bundle, meta=meta), flag_set=settings)

    def to_json(self) -> dict[str, str]:
        axes = {
            "torch": self.torch,
            "env": self.env,
            "device": self.device,
            "dtype": self.dtype,
            "flags": self.flags,
        }
        return {
            "id": self.id,
            "repro": self.repro,
            "source": public_argument(self.bundle.argument),
            **axes,
        }


@functools.cache
def names_release(text: str, env: str, version: str) -> bool:
    try:
        return text == env or names.in_range(version, names.release_range(text))
    except ValueError:
        return text.lower() == "nightly" and ".dev" in version


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """A name with brackets does not match itself as a pattern."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def matches(rule: Filter, cell: Coordinates) -> bool:
    repros = getattr(rule, "repros", None)
    if rule.devices is not None and cell.device not in rule.devices:
        return False
    if rule.dtypes is not None and cell.dtype not in rule.dtypes:
        return False
    if rule.flags is not None and cell.flags.lower() not in map(str.lower, rule.flags):
        return False
    if repros is not None and not is_among(cell.repro, repros):
        return False
    return rule.torch is None or any(
        names_release(text, cell.env, cell.torch) for text in rule.torch
    )
