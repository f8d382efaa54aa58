"""The main job: run the cells, confirm what is new, write the reports."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.serial import Json
from ...core.variants import variants_to_json
from ...core.verdict import FAILING
from ...core.words import count
from .. import errors
from ..cells.cell import Cell
from ..hosts import HostOptions, find_host
from ..planning.planner import Plan
from ..privacy.concealing import public_argument
from ..privacy.paths import scrub
from ..reports.ci import add_step_summary
from ..reports.grid import changed_code
from ..reports.summary import Results, render_summary, tally
from ..reports.terminal import render_terminal
from ..reports.write import write_reports
from ..results.expectations import declared, exit_status, git_bisect_status
from ..results.record import FORMAT, Record, Subject
from ..results.store import Store
from ..running.own_reasons import with_own_reason
from ..running.runner import Runner
from ..running.variants import private_place
from .scripts import confirm_and_export
from .shared_variants import share_variants


@dataclass(frozen=True)
class MatrixRun:
    plan: Plan
    records: Sequence[Record]
    store: Store

    @property
    def status(self) -> int:
        pairs = zip(
            self.records, (cell.bundle.meta.expected for cell in self.plan.cells), strict=True
        )
        status = exit_status(pairs, self.plan.overrides.devices)
        refusals = [error.status for error in self.plan.not_imported.values()]
        if refusals and status != errors.FINDING:
            return errors.INCOMPLETE if self.plan.cells else min(refusals)
        return status

    @property
    def git_bisect_status(self) -> int:
        return git_bisect_status(self.records)

    @functools.cached_property
    def results(self) -> Results:
        """This run's own records, by repro."""
        grouped: dict[str, list[Record]] = {}
        for record in sorted(self.records, key=lambda record: record.order):
            grouped.setdefault(record.repro, []).append(record)
        return [
            (Subject.of(bundle), grouped[name])
            for name, bundle in {c.repro: c.bundle for c in self.plan.cells}.items()
        ]

    def variants_of(self, record: Record) -> Json | None:
        def path_of(bundle: str | None) -> str | None:
            shared = self.store.of(record.repro) / str(bundle)
            return str(shared) if bundle and shared.is_dir() else None

        return (
            variants_to_json(record.evidence.variants, path_of)
            if record.evidence.variants
            else None
        )

    def saved_variants(self) -> list[str]:
        """The newest that fails where the given input does not, for each repro."""
        lines = {}
        for record in self.records:
            variants = record.evidence.variants
            if variants and variants.given not in FAILING and variants.failing:
                lines[record.repro] = self.where_saved(
                    record.repro, str(variants.failing[0].bundle)
                )
        return list(lines.values())

    def where_saved(self, repro: str, bundle: str) -> str:
        if (shared := self.store.of(repro) / bundle).is_dir():
            return f"The input that fails is saved as {shared}."
        private = private_place(self.store.folder, repro, bundle)
        return (
            "The input that fails has your own values, so it is not among the results. "
            f"It is saved as {private}."
        )

    def to_json(self) -> Json:
        changed = changed_code(self.records)

        def cell_to_json(cell: Cell, record: Record) -> Json:
            stored = {
                key: value
                for key, value in record.to_json().items()
                if key not in ("format", "key")
            }
            return {
                **stored,
                "source": public_argument(cell.bundle.argument),
                "cached": record.cached,
                "torch_build": record.environment.get("torch"),
                "expected": declared(cell.bundle.meta.expected, record),
                "notes": cell.bundle.meta.notes,
                "variants": self.variants_of(record),
                "changed_code": changed.get((record.id, record.machine["id"])),
            }

        cells = [cell_to_json(*pair) for pair in zip(self.plan.cells, self.records, strict=True)]
        refused = [
            {
                "source": public_argument(source),
                "reason": scrub(error.public.replace(source, public_argument(source))),
            }
            for source, error in self.plan.not_imported.items()
        ]
        return {"format": FORMAT, "cells": cells, "not_imported": refused, "status": self.status}

    def to_text(self, verbose: bool = False) -> str:
        with_own_words = [
            (subject, [with_own_reason(self.store.folder, record) for record in records])
            for subject, records in self.results
        ]
        lines = [*render_terminal(with_own_words, verbose), *self.saved_variants()]
        if self.records:
            store = self.store
            reused = sum(record.cached for record in self.records)
            page = (
                store.issue_path(self.records[0].repro)
                if len(self.results) == 1
                else store.summary_path()
            )
            lines.append(
                f"{count(len(self.records), 'cell')}: "
                f"{tally(self.records)}{f' ({reused:,} reused)' if reused else ''}. Report: {page}"
            )
        return "\n".join(lines)


def run_matrix(runner: Runner, plan: Plan, host: HostOptions, scripts: bool = True) -> MatrixRun:
    # Verifying a script compiles, which a login node is not for.
    if scripts and host.name == "local":
        records = confirm_and_export(runner, plan.project, plan.cells, runner.run(plan.cells))
    else:
        records = find_host(host.name)(runner, plan.cells, host)
    if host.name == "local":
        share_variants(runner, plan.cells, records)
    done = MatrixRun(plan, records, runner.store)
    if plan.cells:
        write_reports(runner.store, plan.project)
        if "GITHUB_STEP_SUMMARY" in os.environ:
            add_step_summary(render_summary(done.results, plan.project))
    return done
