"""What the two names after `diff` mean: releases, devices, flag sets, or eager and compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...core import devices, flags
from ...core.flags import Settings
from ..cells.axes import AxisChooser
from ..cells.cell import Cell
from ..config.bundle import Bundle
from ..config.flags import BUILT_IN
from ..config.matrix import parse_overrides
from ..environments.releases import Release
from ..errors import InputError
from ..planning.planner import Planner

SideKind = Literal["releases", "devices", "flags", "compiling"]
EAGER_AND_COMPILED = {"eager", "compiled"}


@dataclass(frozen=True)
class RunSide:
    name: str  # As a sentence has it after "with".
    release: Release
    device: str
    flags: str
    flag_set: Settings
    compiles: bool = True

    def cell(self, bundle: Bundle) -> Cell:
        return Cell(bundle, self.release, self.device, "native", self.flags, self.flag_set)

    @property
    def in_eager(self) -> object:
        """All about it that can change what eager computes."""
        settings = {key: value for key, value in self.flag_set.items() if flags.affects_eager(key)}
        return self.release, self.device, settings


def kind_of_sides(planner: Planner, names: Sequence[str]) -> SideKind:
    words = [name.lower() for name in names]
    environments = {entry.name for entry in planner.matrix.file.torch or ()}
    known_sets = set(map(str.lower, [*BUILT_IN, *(planner.matrix.file.flags or ())]))

    def kind_of(name: str) -> SideKind:
        word = name.lower()
        if name in environments:
            return "releases"
        if word in devices.DEVICES:
            return "devices"
        is_written_out = "=" in word and word[:1].isalpha()
        return "flags" if word in known_sets or is_written_out else "releases"

    if set(words) == EAGER_AND_COMPILED:
        return "compiling"
    first, second = map(kind_of, names)
    if first != second or "compiled" in words:
        raise InputError(
            f"{names[0]} and {names[1]} cannot be compared. Name two results folders, two "
            "releases, two devices, two flag sets, or eager and compiled."
        )
    return first


def refuse_options(planner: Planner, kind: SideKind) -> None:
    """An option must not set the very axis on which the sides differ."""
    overrides = planner.overrides
    given = {
        "releases": overrides.releases and "--torch or --python",
        "devices": overrides.devices and "--device",
        "flags": overrides.flags and "--flags",
    }
    if option := given.get(kind):
        raise InputError(f"{option} cannot go with two sides that differ in just that.")


def common_side(planner: Planner, axes: AxisChooser, release: Release) -> RunSide:
    """It has the last of several devices, which is the GPU, and the first of several flag sets."""
    file = planner.matrix.file
    device = (planner.overrides.devices or file.devices or axes.present)[-1]
    named = axes.named_flag_sets(planner.overrides.flags, file.flags or {})
    axes.check()
    name, flag_set = next(iter((named or file.flags or {"default": {}}).items()))
    return RunSide("", release, device, name, flag_set)


def sides_of_releases(planner: Planner, releases: Sequence[Release]) -> list[RunSide]:
    common = common_side(planner, planner.axes(), releases[0])
    return [replace(common, name=f"torch {one.name}", release=one) for one in releases]


def other_sides(planner: Planner, kind: SideKind, names: Sequence[str]) -> list[RunSide]:
    """Both have the newest of the releases that the options or matrix.yaml name."""
    axes = planner.axes()
    releases = axes.releases()
    axes.check()
    common = common_side(planner, axes, max(releases, key=lambda release: release.order))
    planner.apply_patch([common.release])
    words = [name.lower() for name in names]
    if kind == "compiling":
        eager = replace(common, name="eager", compiles=False)
        return [
            eager if word == "eager" else replace(common, name="torch.compile") for word in words
        ]
    if kind == "devices":
        return [replace(common, name=f"the device {word}", device=word) for word in words]

    sides = []
    for name in names:
        overrides = parse_overrides(axes.problems, flag_sets=[name])
        defined = planner.matrix.file.flags or {}
        named = replace(axes, overrides=overrides).named_flag_sets(overrides.flags, defined)
        axes.check()
        label, flag_set = next(iter(named.items()))
        sides.append(replace(common, name=f"the flag set {label}", flags=label, flag_set=flag_set))
    return sides
