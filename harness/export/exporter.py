"""Finding tensors that a script can carry, and proving that the script shows the failure."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from ..cells.cell import Cell
from ..config.bundle import load_bundle
from ..core.devices import packages
from ..core.jobs import Manner, RunScript, SpellTensors
from ..environments.releases import Release
from ..errors import InputError, NoAnswer
from ..hosts.execution.parent import tail
from ..hosts.execution.runner import Runner
from ..hosts.execution.scheduling import work_through
from ..results.findings import Script
from ..results.record import Record
from .check import choose_check
from .script import helper_names, render_script

WHOLE_LOG = 8 << 20


@dataclass(frozen=True)
class Export:
    script: str
    saved: Path | None  # The tensor file, where the real values matter and are too many to write out.
    exact: bool
    failing: str
    clean: str | None
    problem: str | None  # Why it is not verified.
    requirements: tuple[str, ...]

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

    def finding(self, key: str | None = None, minimised: bool = False) -> Script:
        found = Script(script=self.script, status=self.status, verified=not self.problem, loads_file=bool(self.saved))
        return {**found, "failing": self.failing, "clean": self.clean, "key": key, "minimised": minimised}


@dataclass(frozen=True)
class Exporter:
    runner: Runner
    project: Path
    saved_name: str = "repro_tensors.pt"
    pytest: bool = False

    def export(self, cell: Cell, record: Record, clean: Release | None) -> Export:
        """Return the first manner of writing the tensors that is verified, or else the first that could be written."""
        if record.evidence.wide and record.evidence.wide.outcome == "differs":  # Only there can a script show it.
            record = self.runner.measure(cell := replace(cell, dtype="float64"))[0]
            if record.verdict != "diverges":
                raise NoAnswer(f"{cell.id}: no script could be written: it is {record.verdict} there.")
        attempts: list[Export] = []
        reason = "the failure did not show with the script's tensors"
        for manner in get_args(Manner):
            try:
                attempt = self.attempt(cell, record, clean, manner)
            except InputError as refusal:
                reason = str(refusal)
                continue
            if attempt and not attempt.problem:
                return attempt
            attempts += [attempt] if attempt else []
            if attempt and attempt.exact:  # The other manners would give the same values.
                break
        if not attempts:
            raise NoAnswer(f"{cell.id}: no script could be written: {reason}.")
        return attempts[0]

    def attempt(self, cell: Cell, record: Record, clean: Release | None, manner: Manner) -> Export | None:
        job = SpellTensors(
            self.runner.program(cell), manner, choose_check(record).calls, helper_names(cell.bundle.code)["put"]
        )
        outcome = self.runner.pool.perform(self.runner.task(cell, job))
        spelled = outcome.value("writing its tensors")
        if not spelled.exact:
            variant = replace(load_bundle(outcome.folder / "variant", name=cell.repro), meta=cell.bundle.meta)
            seen = self.runner.measure(replace(cell, bundle=variant))[0]
            if (seen.verdict, seen.signature) != (record.verdict, record.signature):
                return None
            record = seen
        saved = outcome.folder / "saved.pt" if spelled.saved else None
        script = render_script(
            cell, record, choose_check(record), spelled, self.project, self.saved_name if saved else None, self.pytest
        )
        runs = [(cell.release, True), *([(clean, False)] if clean else [])]
        problems = work_through(
            runs, lambda run: self.verify(replace(cell, release=run[0]), record, script, saved, run[1]), 2
        )
        problem = next(filter(None, problems), None)
        needs = (*cell.bundle.meta.requirements, *packages(cell.device))
        return Export(script, saved, spelled.exact, cell.env, clean.name if clean else None, problem, needs)

    def verify(self, cell: Cell, record: Record, script: str, saved: Path | None, should_fail: bool) -> str | None:
        """Run the script alone in a folder, on stock torch with an empty cache. Return what was amiss."""
        folder = self.runner.pool.scratch.new_folder("script")
        (folder / "repro.py").write_text(script, encoding="utf-8")
        if saved:
            shutil.copyfile(saved, folder / self.saved_name)
        outcome = self.runner.pool.perform(self.runner.task(cell, RunScript(str(folder / "repro.py")), isolate=True))
        # The whole log, since the stack of a dying process can push what we look for out of its tail.
        log, ended = tail(outcome.folder / "log", WHOLE_LOG), outcome.exit
        if not should_fail:
            right = ended.status == 0 and "no failure on torch" in log
        elif record.evidence.death:
            right = ended.status == record.evidence.death.status and "Eager ran." in log
        else:
            right = ended.status == 1 and "REPRODUCED" in log
        if right and not ended.killed_for:
            return None
        last = ended.trouble or "".join(ended.log.splitlines()[-1:])[:200]
        return (
            f"on torch {cell.env} it does not {'reproduce' if should_fail else 'pass'} (status {ended.status}: {last})"
        )
