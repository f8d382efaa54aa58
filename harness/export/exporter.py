"""Finding tensors that a script can carry, and proving that the script shows the failure."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from ..cells.cell import Cell
from ..core.devices import packages
from ..core.jobs import Manner, RunScript, Spelled
from ..environments.releases import Release
from ..errors import InputError, NoAnswer
from ..hosts.execution.parent import tail
from ..hosts.execution.runner import Runner
from ..hosts.execution.scheduling import work_through
from ..results.findings import ScriptFinding
from ..results.record import Record
from .check import choose_check
from .neutral_tensors import REAL_VALUES, respell
from .script import render_script
from .stripped_bundle import stripped_bundle

WHOLE_LOG = 8 << 20
SAVED_TENSORS = "repro_tensors.pt"


def warning_about(held: Sequence[str], what: str = "The script") -> str | None:
    if not held:
        return None
    return f"{what} holds {' and '.join(held)}, which could not be left out. Post it only if that may be public."


@dataclass(frozen=True)
class Export:
    script: str
    saved: Path | None  # The tensor file, where the real values matter and are too many to write out.
    exact: bool
    failing: str
    clean: str | None
    problem: str | None  # Why it is not verified.
    requirements: tuple[str, ...]
    still_holds: tuple[str, ...] = ()  # What it needs of the user's.

    @property
    def warning(self) -> str | None:
        return warning_about(self.still_holds)

    @property
    def status(self) -> str:
        if self.problem:
            text = f"Not verified: {self.problem}."
        else:
            clean = f", and exits 0 on {self.clean}" if self.clean else ""
            text = f"Verified in a new process: it reproduces on torch {self.failing}{clean}."
        if self.saved:
            text += " The failure needs the real values, so it loads a tensor file, which has to go with it."
        elif not self.exact:
            text += " Seeded tensors stand in for the original ones, so its figures are its own."
        return text + (f" It also needs {', '.join(self.requirements)}." if self.requirements else "")

    def finding(self, key: str | None = None, minimised: bool = False) -> ScriptFinding:
        found = ScriptFinding(
            script=self.script, status=self.status, verified=not self.problem, loads_file=bool(self.saved)
        )
        return {
            **found,
            "failing": self.failing,
            "clean": self.clean,
            "key": key,
            "minimised": minimised,
            "warning": self.warning,
        }


@dataclass(frozen=True)
class Exporter:
    runner: Runner
    project: Path
    saved_name: str = SAVED_TENSORS
    pytest: bool = False
    is_seeded: bool = False  # Whether the bundle's tensors are stand-ins already.

    def export(self, cell: Cell, record: Record, clean: Release | None) -> Export:
        """Return the first manner of writing the tensors that is verified, or else the first that could be written."""
        if record.evidence.wide and record.evidence.wide.outcome == "differs":  # Only there can a script show it.
            record = self.runner.measure(cell := replace(cell, dtype="float64"))[0]
            if record.verdict != "diverges":
                raise NoAnswer(f"{cell.id}: no script could be written: it is {record.verdict} there.")
        try:
            stripped = stripped_bundle(self.runner, cell, record)
        except NoAnswer as error:
            raise NoAnswer(f"{cell.id}: no script could be written: {error}.") from error
        found = self.first_verified(stripped.cell, stripped.record or record, clean)
        return replace(found, still_holds=(*stripped.still_holds, *found.still_holds))

    def first_verified(self, cell: Cell, record: Record, clean: Release | None) -> Export:
        attempts: list[Export] = []
        tried: list[Spelled] = []
        reason = "the failure did not show with the script's tensors"
        for manner in get_args(Manner):
            try:
                variant = respell(self.runner, cell, manner, choose_check(record).calls)
            except InputError as refusal:
                reason = str(refusal)
                continue
            seen = None if variant.spelled in tried else variant.verified_record(self.runner, record)
            tried.append(variant.spelled)
            if seen is None:
                continue
            attempts.append(self.attempt(cell, seen, clean, variant.spelled, variant.saved))
            if not attempts[-1].problem:
                return attempts[-1]
            if variant.spelled.exact:  # The other manners would give the same values.
                break
        if not attempts:
            raise NoAnswer(f"{cell.id}: no script could be written: {reason}.")
        return attempts[0]

    def attempt(
        self, cell: Cell, record: Record, clean: Release | None, spelled: Spelled, saved: Path | None
    ) -> Export:
        script = render_script(
            cell, record, choose_check(record), spelled, self.project, self.saved_name if saved else None, self.pytest
        )
        runs = [(cell.release, True), *([(clean, False)] if clean else [])]
        problems = work_through(
            runs, lambda run: self.verify(replace(cell, release=run[0]), record, script, saved, run[1]), 2
        )
        problem = next(filter(None, problems), None)
        needs = (*cell.bundle.meta.requirements, *packages(cell.device))
        held = (REAL_VALUES,) if spelled.holds_real_values and not self.is_seeded else ()
        exact = spelled.exact and not self.is_seeded
        return Export(script, saved, exact, cell.env, clean.name if clean else None, problem, needs, held)

    def verify(self, cell: Cell, record: Record, script: str, saved: Path | None, should_fail: bool) -> str | None:
        """Run the script alone in a folder, on stock torch with an empty cache. Return what was amiss."""
        folder = self.runner.pool.scratch.new_folder("script")
        (folder / "repro.py").write_text(script, encoding="utf-8")
        if saved:
            shutil.copyfile(saved, folder / self.saved_name)
        outcome = self.runner.pool.perform(self.runner.task(cell, RunScript(str(folder / "repro.py")), isolate=True))
        # The whole log, since the stack of a dying process can push what we look for out of its tail.
        log = tail(outcome.folder / "log", WHOLE_LOG)
        ended = outcome.exit
        if not should_fail:
            right = ended.status == 0 and "no failure on torch" in log
        elif record.evidence.death:
            right = ended.status == record.evidence.death.status and "Eager ran." in log
        else:
            right = ended.status == 1 and "REPRODUCED" in log
        if right and not ended.killed_for:
            return None
        conclusions = re.findall(r"(?m)^(\w+(?:Error|Exception)\b|REPRODUCED|no failure)", ended.log)
        last = ended.trouble or "".join(conclusions[-1:])  # The rest of its output may be the program's own.
        return (
            f"on torch {cell.env} it does not {'reproduce' if should_fail else 'pass'} (status {ended.status}: {last})"
        )
