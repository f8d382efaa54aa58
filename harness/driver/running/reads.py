"""What a script took from outside, and whether all of that is still as it was."""

import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ...core.files import stamp
from ...core.jobs import Read
from ...core.serial import from_json
from ..config.flags import OWN_VARIABLES
from ..files import digest_of, read_json, write_json
from .variables import is_passed_on

# Progress bars ask for the terminal's, and the last is set by our own command.
UNIMPORTANT = re.compile(
    r"(COLOR)?TERM(_\w+)?|COLUMNS|LINES|(NO|FORCE)_COLOR|PYDANTIC_DISABLE_PLUGINS"
)


def now(read: Read) -> str:
    """A variable that workers do not get matters only by being there, since the report then names
    it.
    """
    if read.kind == "variable":
        return digest_of(
            os.environ.get(read.name) if is_passed_on(read.name) else read.name in os.environ
        )
    return stamp(read.name, read.kind)


def reads_of(job: Path, sandboxed: bool) -> list[Read]:
    """A sandboxed script reads copies, which say nothing of the originals later on."""
    reads = [Read("unknown", "it ran in the sandbox")] if sandboxed else []
    try:
        reads += [
            from_json(Read, json.loads(line)) for line in (job / "reads").read_bytes().splitlines()
        ]
    except (OSError, ValueError):
        reads.append(Read("unknown", "what it read was not written down"))
    stamped = (
        Read(read.kind, read.name, now(read)) if read.kind == "variable" else read for read in reads
    )
    return sorted(set(stamped), key=lambda read: (read.kind, read.name, read.stamp))


def reads_of_bundle(job: Path) -> list[Read]:
    """A cell that died before it ran anything has read nothing."""
    return reads_of(job, sandboxed=False) if (job / "reads").is_file() else []


def unchanged(reads: Iterable[Read]) -> bool:
    return all(read.kind != "unknown" and now(read) == read.stamp for read in reads)


class ReadMemo:
    """What each cell's script read when it was last run.

    It holds this machine's paths, so it is not among results.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Within one command, even what cannot be followed is taken to stay.
        self.fresh: dict[str, str] = {}

    def key(self, key: str, reads: list[Read] | None) -> str | None:
        """The cell's key with its reads, or None where a stored verdict can no
        longer be trusted.
        """
        if reads is not None:
            write_json(self.folder / f"{key}.json", reads)
            self.fresh[key] = digest_of(key, reads)
        if key in self.fresh:
            return self.fresh[key]
        reads = read_json(self.folder / f"{key}.json", list[Read])
        return digest_of(key, reads) if reads is not None and unchanged(reads) else None

    def key_of_bundle(self, key: str, reads: list[Read] | None) -> str | None:
        """Most read nothing outside themselves, and their results can be reused wherever they are
        taken.
        """
        memo = self.folder / f"{key}.json"
        if reads == []:
            memo.unlink(missing_ok=True)
        return self.key(key, reads) if reads or memo.exists() else key


def withheld(reads: Iterable[Read], given: Collection[str]) -> list[str]:
    asked = (read.name for read in reads if read.kind == "variable" and read.name in os.environ)
    asked = (name for name in asked if not UNIMPORTANT.fullmatch(name))
    return [
        name
        for name in asked
        if not (is_passed_on(name) or name in given or OWN_VARIABLES.fullmatch(name))
    ]
