"""index.html: every cell and its evidence on one page that loads nothing else."""

from collections.abc import Sequence
from pathlib import Path

from ...core.evidence import Output
from ...core.serial import Json, to_json
from ...core.verdict import WORST_FIRST
from ...core.words import sentence, when
from ..results.record import Record, Subject
from . import evidence, templates
from .advice import patch_notes
from .conclusion import conclude
from .grid import amount, changed_code, machine_name
from .losses import loss_note
from .summary import Results, headline, remark

FIGURES = (
    "path",
    "call",
    "elements",
    "differing",
    "max_abs",
    "eager_error",
    "compiled_error",
    "assert_close",
    "same",
)
MOST_OUTPUTS = 8


def output_data(output: Output, record: Record) -> Json:
    flat = to_json(output)
    return {
        **{key: flat.get(key) for key in FIGURES},
        "envelope": flat.get("rms_bound") or flat.get("typical_bound") or flat.get("bound"),
        "when": when(output, record.evidence.eager),
    }


def cell_data(record: Record, changed: bool | None) -> Json:
    outputs = [output_data(output, record) for output in record.evidence.outputs[:MOST_OUTPUTS]]
    facts = [
        *evidence.facts(record),
        *patch_notes([record]),
        *(["This flag set did not change the generated code."] if changed is False else []),
    ]
    losses = record.evidence.compared.losses if record.evidence.compared else None
    axes = {
        key: getattr(record, key) for key in ("id", "env", "device", "dtype", "flags", "verdict")
    }
    if record.confirmed:
        facts.append("The failure was repeated in a new process with an empty cache.")
    curves = {**to_json(losses), "note": loss_note(losses)} if losses else None
    return {
        **axes,
        "reason": sentence(record.reason),
        "amount": amount(record),
        "machine": machine_name(record.machine),
        "facts": facts,
        "outputs": outputs,
        "losses": curves,
        "log": evidence.error_log(record)[-2000:],
    }


def render_page(results: Results, project: Path) -> str:
    everything = [record for _, records in results for record in records]
    changed = changed_code(everything)

    def repro_data(subject: Subject, records: Sequence[Record]) -> Json:
        cells = [
            cell_data(record, changed.get((record.id, record.machine["id"]))) for record in records
        ]
        return {
            "name": subject.name,
            "conclusion": conclude(subject, records),
            "remark": remark(subject, records),
            "cells": cells,
        }

    envs = [env for _, env in sorted({(record.release_order, record.env) for record in everything})]
    data = {
        "verdicts": WORST_FIRST,
        "envs": envs,
        "repros": [repro_data(*result) for result in results],
    }
    return templates.render("index.html.j2", project, headline=headline(results), data=data)
