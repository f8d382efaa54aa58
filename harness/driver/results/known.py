"""The catalogue of bugs that have an upstream issue, so that nobody files one of them again.

`nox -s catalogue` makes it from the bundles in repros/.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.serial import from_json
from ...core.verdict import CLEAN
from ..config.names import in_range
from .findings import ScriptFinding
from .record import Record, Subject

CATALOGUE = Path(__file__).with_name("known_bugs.json")


def operator_set(operators: Iterable[str]) -> list[str]:
    return sorted({operator.strip("_") for operator in operators})


def kind_of_dtype(dtype: str | None) -> str:
    return "floating" if "float" in (dtype or "") else "integer"


def generates_triton(device: str) -> bool:
    return device != "cpu"


@dataclass(frozen=True)
class KnownBug:
    name: str  # Of its bundle.
    issue: str
    key: str  # Its FailureKey.
    operators: list[list[str]]  # Those of its bundle, and those of its minimal program.
    dtype: str
    device: str
    releases: str  # The range that has it.
    fixed_in: str | None

    @property
    def state(self) -> str:
        """It follows the word "which"."""
        return (
            f"was fixed in torch {self.fixed_in}" if self.fixed_in else "no release is known to fix"
        )

    @property
    def sentence(self) -> str:
        evidence = "It fails in the same way, with the same operators and on the same releases,"
        return (
            f"{evidence} as the known bug {self.name}, which {self.state}. "
            f"See {self.issue} before you file it."
        )

    def is_in(self, record: Record) -> bool:
        return not self.releases or in_range(record.torch, self.releases)

    def fits_releases(self, failure: Record, records: Sequence[Record]) -> bool:
        """It must fail like this on each release that has the bug, and on no other, as far as it
        was run.
        """
        alike = [record for record in records if record.combination == failure.combination]
        with_bug = [record for record in alike if record.failure_key == failure.failure_key]
        passing = [
            record
            for record in alike
            if record.verdict in CLEAN and "patch" not in record.environment
        ]
        return all(map(self.is_in, with_bug)) and not any(map(self.is_in, passing))

    def matches(self, failure: Record, records: Sequence[Record], script: ScriptFinding) -> bool:
        return (
            str(failure.failure_key) == self.key
            and operator_set(script.get("operators", [])) in self.operators
            and kind_of_dtype(script.get("dtype")) == kind_of_dtype(self.dtype)
            and generates_triton(failure.device) == generates_triton(self.device)
            and self.fits_releases(failure, records)
        )


@functools.cache
def catalogue() -> list[KnownBug]:
    return from_json(list[KnownBug], json.loads(CATALOGUE.read_bytes()))


def known_bug(
    subject: Subject, failure: Record, records: Sequence[Record], script: ScriptFinding
) -> KnownBug | None:
    """A bundle that names the issue itself needs no telling."""
    others = (bug for bug in catalogue() if bug.issue != subject.meta.source)
    return next((bug for bug in others if bug.matches(failure, records, script)), None)
