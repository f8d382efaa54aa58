"""The experiments of one triage, kept until it has finished.

None is made twice, and an interrupted one can go on.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ...core.verdict import TRANSIENT
from ..files import read_json, write_json
from ..results.record import Record


@dataclass(frozen=True)
class Experiment:
    record: Record
    code: str | None  # What inductor generated.


@dataclass(frozen=True)
class Journal:
    folder: Path  # In the cache, since nothing in these records has been concealed.

    def find(self, key: str) -> Experiment | None:
        return read_json(self.folder / f"{key}.json", Experiment)

    def keep(self, key: str, experiment: Experiment) -> None:
        # Most cuts of a program break it, and do so every time.
        if experiment.record.verdict not in TRANSIENT - {"broken"}:
            write_json(self.folder / f"{key}.json", experiment)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
