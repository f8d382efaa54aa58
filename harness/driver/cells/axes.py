"""Which axes apply to a bundle: the command line's, else its own, else matrix.yaml's, else the
defaults.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.devices import INTERPRETER
from ...core.flags import Settings, is_hand_written
from ..config import flags, names
from ..config.bundle import Bundle
from ..config.document import Document, Location
from ..config.matrix import Matrix, Overrides
from ..config.schema import Axes, ReleaseEntry
from ..environments.patch_file import Patch
from ..environments.releases import Release
from ..errors import InputError, suggest
from .plan import BundleAxes

Resolver = Callable[[ReleaseEntry, Path], list[Release]]


def flag_sets_of(bundles: Iterable[Bundle]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for bundle in bundles:
        found.update(bundle.meta.matrix.flags or {})
    return found


@dataclass
class AxisChooser:
    """Gathers problems as it goes; `check` raises them together."""

    matrix: Matrix
    overrides: Overrides
    present: Sequence[str]  # This machine's devices.
    resolve: Resolver
    problems: list[str]
    # The releases of bundles that name none, once they are known.
    common: list[Release] | None = None
    patch: Patch | None = None

    def check(self) -> None:
        if self.problems:
            raise InputError(*dict.fromkeys(self.problems))

    def resolved(
        self, entries: Sequence[ReleaseEntry], written: Document | str, location: Location = ()
    ) -> list[Release]:
        """`written` is the file that they stand in, or the option that gave them."""
        found: dict[str, Release] = {}
        for index, entry in enumerate(entries):
            if isinstance(written, Document):
                where = written.where((*location, index))
                folder = Path(written.name).parent
            else:
                where = "--python" if entry.python else written
                folder = Path()
            try:
                for release in self.resolve(entry, folder):
                    if found.setdefault(release.name, release) != release:
                        raise ValueError(
                            f'two environments are called "{release.name}". '
                            "Name each in matrix.yaml, "
                            "like {name: dev, python: PATH}."
                        )
            except ValueError as error:
                self.problems.append(f"{where}: {error}")
        return list(found.values())

    def releases(self, bundle: Bundle | None = None) -> list[Release]:
        chosen = self.unpatched_releases(bundle)
        return [release.with_patch(self.patch) for release in chosen] if self.patch else chosen

    def unpatched_releases(self, bundle: Bundle | None) -> list[Release]:
        own = bundle.meta.matrix.torch if bundle else None
        if bundle and own and not self.overrides.releases:
            for entry in own:
                # That would start a program of the bundle's choosing outside any sandbox.
                if entry.python:
                    where = bundle.document.where(("matrix", "torch"))
                    self.problems.append(
                        f"{where}: a bundle cannot name an interpreter. "
                        "Use matrix.yaml or --python."
                    )
                    return []
            return self.resolved(own, bundle.document, ("matrix", "torch"))
        if self.common is None:
            if self.overrides.releases or not self.matrix.file.torch:
                self.common = self.resolved(
                    self.overrides.releases or [ReleaseEntry(version="latest")], "--torch"
                )
            else:
                self.common = self.resolved(
                    self.matrix.file.torch, self.matrix.document, ("torch",)
                )
        return self.common

    def flag_sets(self, bundle: Bundle, others: dict[str, Settings]) -> dict[str, Settings]:
        own = bundle.meta.matrix.flags or {}
        shared = self.matrix.file.flags or {}
        if not self.overrides.flags:
            return own or shared or {"default": {}}
        return self.named_flag_sets(self.overrides.flags, {**others, **shared, **own})

    def named_flag_sets(
        self, wanted: Sequence[str], defined: dict[str, Settings]
    ) -> dict[str, Settings]:
        """`defined` are the sets that files define, beside the built-in ones and those of the
        command line.
        """
        known = {**flags.BUILT_IN, **defined, **self.overrides.inline}
        chosen = {}
        for name in wanted:
            spelled = (
                name
                if name in known
                else next((key for key in known if key.lower() == name.lower()), None)
            )
            if spelled is None:
                self.problems.append(
                    f'--flags: there is no flag set "{name}". {suggest(name, known)}'
                )
            else:
                chosen[spelled] = known[spelled]
        return chosen

    def devices(self, bundle: Bundle) -> Sequence[str]:
        """A kernel is meant for the GPU where there is one.

        On the CPU, only the interpreter can run a Triton one.
        """
        present = self.present[-1:] if is_hand_written(bundle.meta.settings) else self.present
        devices = (
            self.overrides.devices
            or bundle.meta.matrix.devices
            or self.matrix.file.devices
            or present
        )
        if not bundle.has_triton_candidate:
            return list(devices)
        return [INTERPRETER if device == "cpu" else device for device in devices]

    def check_exclusions(
        self, axes: Axes, written: Document, location: Location, sets: set[str]
    ) -> None:
        """A misspelt name would silently exclude nothing."""
        entries = [*(axes.torch or ()), *(self.matrix.file.torch or ())]
        envs = {entry.name for entry in entries} | {"nightly"}
        for index, rule in enumerate(axes.exclude):
            for name in rule.flags or ():
                if name.lower() not in map(str.lower, sets):
                    where = written.where((*location, index, "flags"))
                    self.problems.append(
                        f'{where}: there is no flag set "{name}". {suggest(name, sets)}'
                    )
            for text in rule.torch or ():
                try:
                    if text not in envs:
                        names.release_range(text)
                except ValueError as error:
                    self.problems.append(f"{written.where((*location, index, 'torch'))}: {error}")

    def of_bundles(
        self, bundles: Sequence[Bundle], neighbours: Callable[[], Sequence[Bundle]] = tuple
    ) -> list[BundleAxes]:
        """`neighbours` gives the bundles not selected, whose flag sets matrix.yaml may also
        exclude.
        """
        file = self.matrix.file
        others = flag_sets_of(bundles)
        sets = {*flags.BUILT_IN, *others, *(file.flags or ())}
        excluded = itertools.chain.from_iterable(rule.flags or () for rule in file.exclude)
        if not sets.issuperset(excluded):
            sets |= set(flag_sets_of(neighbours()))
        self.check_exclusions(file, self.matrix.document, ("exclude",), sets)
        found = []
        for bundle in bundles:
            own = bundle.meta.matrix
            self.check_exclusions(own, bundle.document, ("matrix", "exclude"), sets)
            devices = self.devices(bundle)
            dtypes = self.overrides.dtypes or own.dtypes or file.dtypes or ["native"]
            exclude = [*file.exclude, *own.exclude]
            found.append(
                BundleAxes(
                    bundle,
                    self.releases(bundle),
                    devices,
                    dtypes,
                    self.flag_sets(bundle, others),
                    exclude,
                )
            )
        return found
