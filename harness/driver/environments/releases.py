"""From what the torch axis says to particular builds."""

import difflib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from ..config.flags import table
from ..config.names import in_range
from ..config.schema import ReleaseEntry
from ..errors import MachineError
from .environment import identify
from .index import Indexes, without_credentials
from .patch_file import Patch

PATCHED = "+patch."  # In a release's name, before the start of the patch's hash.


@dataclass(frozen=True)
class Release:
    name: str  # In cell ids.
    version: str  # Without its local tag.
    channel: str = "stable"
    tag: str | None = None
    triton: str | None = None
    python: str | None = None
    patch: Patch | None = None

    @classmethod
    def of(
        cls, version: Version | str, channel: str | None = None, tag: str | None = None
    ) -> "Release":
        version = Version(str(version))
        channel = channel or ("nightly" if version.is_devrelease else "stable")
        # PyTorch's candidates carry the final version number, so only the name tells them apart.
        name = f"{version}rc" if channel == "rc" and not version.is_prerelease else str(version)
        return cls(name, str(version), channel, tag)

    def with_patch(self, patch: Patch) -> "Release":
        return replace(self, name=f"{self.name}{PATCHED}{patch.digest[:8]}", patch=patch)

    @property
    def unpatched(self) -> "Release":
        return (
            replace(self, name=self.name.rpartition(PATCHED)[0], patch=None) if self.patch else self
        )

    @property
    def order(self) -> tuple[Version, bool, str]:
        return Version(self.version), self.channel != "rc", self.name


def newest_patches(versions: Iterable[Version]) -> list[Version]:
    return list({version.release[:2]: version for version in sorted(versions)}.values())


def no_such(wanted: str, offered: list[Version]) -> ValueError:
    texts = [str(version) for version in offered]
    minor = [text for text in texts if text.split(".")[:2] == wanted.split(".")[:2]]
    run_together = [
        text for text in texts if wanted.replace(".", "").startswith("".join(text.split(".")[:2]))
    ]
    nearest = (
        minor[-1:] or run_together[-1:] or difflib.get_close_matches(wanted, texts, n=1, cutoff=0)
    )
    return ValueError(f"there is no torch {wanted}. The nearest release is {nearest[0]}.")


def prereleases(indexes: Indexes, channel: str, fresh: bool = True) -> list[Version]:
    offered = indexes.versions(channel, fresh)
    if not offered:
        url = without_credentials(indexes.listing_urls(channel)[0])
        raise MachineError(
            f"PyTorch's {channel} index, {url}, cannot be reached. "
            "REPROMATRIX_PYTORCH_INDEX names a mirror."
        )
    return offered


def resolve_version(text: str, indexes: Indexes) -> list[Release]:
    if text in ("nightly", "rc"):
        return [Release.of(prereleases(indexes, text)[-1], text)]
    if text == "latest":
        return [Release.of(indexes.versions()[-1])]
    if not text[0].isdigit():
        return resolve_range(text, indexes)
    wanted = Version(text)
    if wanted.is_devrelease:  # One that the index has dropped may still be installed here.
        return [Release.of(wanted.public, "nightly", wanted.local)]
    return [
        resolve_candidate(text, indexes) if wanted.is_prerelease else resolve_stable(text, indexes)
    ]


def resolve_range(text: str, indexes: Indexes) -> list[Release]:
    chosen = newest_patches(
        version for version in indexes.versions() if in_range(str(version), text)
    )
    if not chosen:
        raise ValueError(
            f"no supported release lies in {text}. The newest is {indexes.versions()[-1]}."
        )
    return [Release.of(version) for version in chosen]


def resolve_candidate(text: str, indexes: Indexes) -> Release:
    wanted = Version(text)
    offered = prereleases(indexes, "rc")
    for version in (Version(wanted.public), Version(wanted.base_version)):
        if version in offered:
            return Release.of(version, "rc", wanted.local)
    raise no_such(text, offered)


def resolve_stable(text: str, indexes: Indexes) -> Release:
    """A version without its patch number stands for the newest patch."""
    wanted = Version(text)
    if len(wanted.release) > 2 and wanted.public in table().releases:
        return Release.of(wanted.public, tag=wanted.local)
    for fresh in (False, True):
        offered = indexes.versions(fresh=fresh)
        if found := [
            version
            for version in offered
            if version.release[: len(wanted.release)] == wanted.release
        ]:
            return Release.of(found[-1], tag=wanted.local)
    raise no_such(text, offered)


def resolve(entry: ReleaseEntry, indexes: Indexes, folder: Path = Path()) -> list[Release]:
    """Raises ValueError where the entry names nothing that exists."""
    if entry.python:
        path = os.path.expanduser(entry.python)
        found = shutil.which(path if os.sep not in path else os.path.abspath(folder / path))
        if found is None:
            raise ValueError(
                f"there is no interpreter {entry.python}. Give the path of a python that has torch."
            )
        try:
            version = Version(identify(found)["torch"]).public
        except MachineError as error:
            raise ValueError(str(error)) from error
        return [Release(entry.name or version, version, python=os.path.abspath(found))]
    assert entry.version is not None
    releases = resolve_version(entry.version, indexes)
    if entry.name and len(releases) > 1:
        raise ValueError(
            f'the name "{entry.name}" cannot stand for several releases. Give it one version.'
        )
    return [
        Release(entry.name or r.name, r.version, r.channel, r.tag, entry.triton) for r in releases
    ]
