"""Which combinations differ and by how much: releases across, everything else down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...core import words
from ...core.verdict import FAILING, WORST_FIRST
from ..environments.machine import Description
from ..results.record import Record
from . import markdown
from .markdown import Markdown

RUN_TIME_KEYS = ("tf32", "env", "torch.")  # These can change results without changing the code.
K = TypeVar("K")
SAME_CODE = "†"
CONFIRMED = "✓"
LEGEND = {
    "identical": '"identical" means bitwise equal to eager.',
    "rounding": (
        '"rounding" means different from eager by no more than floating-point rounding explains.'
    ),
    "diverges": '"diverges" means different from eager in a way that rounding does not explain.',
    "unstable": (
        '"unstable" means different only where the result is undefined, or not fully compared.'
    ),
    "broken": '"broken" means that the program fails in eager too.',
    "uncompiled": '"uncompiled" means that nothing was compiled.',
    "native": 'The dtype "native" means that the tensors keep the dtypes they were given.',
    "max diff": '"max diff" is the largest absolute difference.',
    CONFIRMED: (
        f"{CONFIRMED} marks a failure that was repeated in a new process with an empty cache."
    ),
    SAME_CODE: f"{SAME_CODE} marks flags that did not change the generated code.",
}


def changed_code(records: Sequence[Record]) -> dict[tuple[str, str], bool]:
    """Says for each cell id and machine whether its flag set generated other code than `default`
    did, where both are known.
    """

    def place(record: Record) -> tuple[str, ...]:
        return record.repro, record.env, record.device, record.dtype, record.machine["id"]

    def code(record: Record) -> str | None:
        return record.evidence.compilation.code_digest if record.evidence.compilation else None

    defaults = {place(record): code(record) for record in records if record.flags == "default"}
    return {
        (record.id, record.machine["id"]): code(record) != defaults[place(record)]
        for record in records
        if record.flags != "default" and code(record) and defaults.get(place(record))
    }


def amount(record: Record) -> str:
    """How it differs, in a few words that follow the verdict."""
    outputs = [output for output in record.evidence.outputs if output.differs]
    if record.verdict == "crashes":
        key = record.failure_key
        if key.exception or key.status is None:
            return key.exception or ""
        return words.signal_name(key.status) or f"exit status {key.status}"
    if record.verdict not in ("diverges", "rounding", "inconclusive") or not outputs:
        return ""
    output = outputs[0] if outputs[0].is_fault else words.largest_difference(outputs)
    if (found := output.differences) is None:
        return f"different {output.mismatch.kind}" if output.mismatch else ""
    if output.step and record.verdict == "rounding":
        return f"in {words.count(found.differing, 'element')}"
    if found.nan[0] != found.nan[1]:
        return "NaN"
    return f"max diff {words.number(found.max_abs)}" if found.max_abs else ""


def entry(record: Record, same_code: bool = False) -> Markdown:
    verdict = Markdown(f"**{record.verdict}**") if record.verdict in FAILING else record.verdict
    variants = record.evidence.variants
    trials = variants.trials if variants else None
    is_flaky = record.confirmed is False
    details = [amount(record)]
    if record.severity in ("negligible", "small"):
        details.append(f"a {record.severity} error")
    if is_flaky and record.repeats:
        details.append(f"failed in {record.repeats[0]} of {record.repeats[1]} runs")
    if trials:
        details.append(f"{trials.failing} of {trials.run} new inputs fail")
    in_brackets = f"({'; '.join(filter(None, details))})" if any(details) else ""
    marks = [in_brackets, CONFIRMED if record.confirmed else "", SAME_CODE if same_code else ""]
    return markdown.join([verdict, *filter(None, marks)])


def worst(records: Sequence[Record]) -> Record:
    return min(records, key=lambda record: WORST_FIRST.index(record.verdict))


def machine_name(machine: Description) -> str:
    return ", ".join(filter(None, (machine["cpu"], machine["gpu"])))


def machine_labels(records: Sequence[Record]) -> dict[str, str]:
    ids = sorted({record.machine["id"] for record in records})
    return {machine: f"M{number}" for number, machine in enumerate(ids, 1)}


def by_release(records: Sequence[Record]) -> dict[str, list[Record]]:
    columns: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.release_order):
        columns.setdefault(record.env, []).append(record)
    return columns


def keep_worst(groups: dict[K, list[Record]], limit: int) -> list[K]:
    """The keys in their own order, less the least alarming beyond the limit.

    Later ones win ties.
    """
    ranked = sorted(groups, key=lambda key: -WORST_FIRST.index(worst(groups[key]).verdict))[::-1]
    chosen = set(ranked[:limit])
    return [key for key in groups if key in chosen]


@dataclass(frozen=True)
class Grid:
    table: Markdown
    legend: list[str]
    left_out: list[str]


def rows_of(records: Sequence[Record]) -> dict[tuple[str, ...], list[Record]]:
    """Rows that were skipped throughout are left to the list of what did not run."""
    machines = machine_labels(records)
    rows: dict[tuple[str, ...], list[Record]] = {}
    for record in sorted(records, key=lambda record: record.order[2:]):
        where = (
            f"{record.device} ({machines[record.machine['id']]})"
            if len(machines) > 1
            else record.device
        )
        rows.setdefault((where, record.dtype, record.flags), []).append(record)
    ran = {
        key: row for key, row in rows.items() if any(record.verdict != "skipped" for record in row)
    }
    return ran or rows


def legend_of(shown: str) -> list[str]:
    return [text for mark, text in LEGEND.items() if mark in shown]


def build_grid(records: Sequence[Record], most_rows: int, most_columns: int) -> Grid:
    changed = changed_code(records)
    rows = rows_of(records)
    columns = by_release(records)
    kept_rows = keep_worst(rows, most_rows)
    kept_columns = keep_worst(columns, most_columns)

    def cell(record: Record | None) -> Markdown:
        if record is None:
            return Markdown("")
        at_run_time = any(key.startswith(RUN_TIME_KEYS) for key in record.flag_set)
        return entry(
            record, changed.get((record.id, record.machine["id"])) is False and not at_run_time
        )

    body = []
    for key in kept_rows:
        by_env = {record.env: record for record in rows[key]}
        body.append([*key, *(cell(by_env.get(env)) for env in kept_columns)])
    shown = " ".join(text for row in body for text in (row[1], *row[3:]))
    dropped = {"row": len(rows) - len(kept_rows), "release": len(columns) - len(kept_columns)}
    return Grid(
        markdown.table(
            ["device", "dtype", "flags", *(f"torch {env}" for env in kept_columns)], body
        ),
        legend_of(shown),
        [
            f"{words.count(number, name)} of the table, with the least severe verdicts"
            for name, number in dropped.items()
            if number
        ],
    )


def machine_row(machine: Description) -> tuple[str, str | None, str | None]:
    return machine_name(machine), machine.get("vector"), machine.get("compiler")
