"""Storing what has been measured, without what is private in it."""

import os
from dataclasses import replace
from pathlib import Path

from ...core.evidence import Evidence, Limitation
from ...core.serial import from_json, to_json
from ...core.verdict import FAILING
from ..cells.cell import Cell
from ..config.bundle import Bundle
from ..files import cache_folder, digest_of, write_json
from ..privacy.concealing import Concealer
from ..results.record import Record, Subject
from ..results.store import Store
from .cell_jobs import CellJobs
from .own_reasons import keep_own_reason


def public_record(record: Record, concealer: Concealer) -> Record:
    """As it may be stored and shown."""
    texts = {
        "reason": record.reason,
        "limitations": record.limitations,
        "evidence": record.evidence,
    }
    public = concealer.data(to_json(texts))
    return replace(
        record,
        reason=public["reason"],
        limitations=from_json(list[Limitation], public["limitations"]),
        evidence=from_json(Evidence, public["evidence"]),
    )


def save_record(
    store: Store, jobs: CellJobs, cell: Cell, record: Record, code: str | None
) -> Record:
    """Returns the record as it was stored."""
    concealer = jobs.concealer(cell.bundle)
    if code and record.verdict in FAILING:
        store.save_code(record, concealer.code(code))
    public = store.save(public_record(record, concealer))
    keep_own_reason(store.folder, record, public, jobs.options.variables.values())
    return public


def argument_path(store: Store, repro: str) -> Path:
    """Returns the place of the argument that last named a repro, where that is a path which results
    must not hold.
    """
    return cache_folder() / "arguments" / f"{digest_of(store.folder.absolute(), repro)}.json"


def save_subject(store: Store, bundle: Bundle) -> None:
    subject = Subject.of(bundle)
    store.save_subject(subject)
    if subject.argument == bundle.argument:
        argument_path(store, bundle.name).unlink(missing_ok=True)
    else:
        write_json(argument_path(store, bundle.name), os.path.abspath(bundle.argument))
