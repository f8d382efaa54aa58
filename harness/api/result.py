"""A verdict as the library hands it out."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..core import words
from ..core.evidence import Evidence, RunConditions
from ..core.judge import judge
from ..core.serial import Json, to_json
from ..core.variants import variants_to_json
from ..core.verdict import CLEAN, FAILING, Severity, Verdict
from .saving import KeptCall
from .self_check import failed_checks


def free_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().absolute()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists already; remove it or choose another folder")
    return path


@dataclass(frozen=True, repr=False)
class Result:
    """The verdict on one call.

    It is true only for a pass: `identical`, `rounding` or `unstable`.
    """

    verdict: Verdict
    reason: str
    resolution: float | None = None
    severity: Severity | None = None
    place: str = ""
    # As a cell's, where the input was varied.
    variants: Json | None = field(default=None, compare=False)
    limitations: list[Json] = field(default_factory=list, compare=False)  # As a cell's.
    # Or why it is not kept.
    _call: KeptCall | str = field(default="the call could not be copied", compare=False)

    def __bool__(self) -> bool:
        return self.verdict in CLEAN

    def __repr__(self) -> str:
        grade = f" ({self.severity})" if self.severity else ""
        lines = [f"{self.verdict}{grade}: {self.place}", " ".join(self.reason.splitlines())]
        if self.verdict in FAILING and isinstance(self._call, KeptCall):
            lines.append(
                "To report it, call its save(FOLDER), and then run `repromatrix triage FOLDER`."
            )
        elif self and self.resolution:
            lines.append(
                f"A relative error of {words.share(self.resolution)} in a whole result "
                "would have been detected."
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, repr(self).split("\n"))
        return (
            '<p class="tex2jax_ignore '
            f'mathjax_ignore"><strong>{first}</strong><br>{"<br>".join(rest)}</p>'
        )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the call as a bundle into a new or empty folder.

        Raises RuntimeError with the reason if it cannot.
        """
        if isinstance(self._call, str):
            raise RuntimeError(f"no bundle can be saved: {self._call}")
        self._call.save(path := free_folder(folder))
        return path


def result_of(evidence: Evidence, place: str, call: KeptCall | str) -> Result:
    if evidence.comparison and evidence.comparison.replays:
        evidence = evidence.under(RunConditions(failed_checks=failed_checks()))
    found = judge(evidence)
    variants = (
        variants_to_json(evidence.variants, lambda bundle: None) if evidence.variants else None
    )
    limitations = to_json(found.limitations)
    return Result(
        found.verdict,
        found.reason,
        found.resolution,
        found.severity,
        place,
        variants,
        limitations,
        call,
    )
