"""Which combinations differ and by how much: releases across, everything else down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..core import words
from ..core.verdict import FAILING, WORST_FIRST
from ..environments.machine import Description
from ..results.record import Record
from . import markdown
from .markdown import Markdown

RUN_TIME_KEYS = ("tf32", "env", "torch.")  # These can change results without changing the code.
K = TypeVar("K")
SAME_CODE = "†"
CONFIRMED = "✓"


def changed_code(records: Sequence[Record]) -> dict[tuple[str, str], bool]:
    """By cell id and machine: whether its flag set generated other code than `default` did, where both are known."""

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
    outputs = [output for output in record.evidence.outputs if output.differs]
    if record.verdict == "crashes":
        return (record.signature or "").split(" ")[-1]
    if record.verdict not in ("diverges", "rounding", "inconclusive") or not outputs:
        return ""
    output = outputs[0] if outputs[0].is_fault else words.largest_difference(outputs)
    if (found := output.differences) is None:
        return output.mismatch.kind if output.mismatch else ""
    if output.step and record.verdict == "rounding":
        return words.count(found.differing, "flip")
    if found.nan[0] != found.nan[1]:
        return "NaN"
    return words.number(found.max_abs) if found.max_abs else ""


def entry(record: Record, same_code: bool = False) -> Markdown:
    verdict = Markdown(f"**{record.verdict}**") if record.verdict in FAILING else record.verdict
    trials = record.evidence.trials
    marks = [
        amount(record),
        f"({record.severity})" if record.severity in ("negligible", "small") else "",
        CONFIRMED if record.confirmed else "",
        f"(flaky {record.repeats[0]}/{record.repeats[1]})" if record.confirmed is False and record.repeats else "",
        f"({trials.diverging + trials.crashing}/{trials.run} trials fail)" if trials else "",
        SAME_CODE if same_code else "",
    ]
    return markdown.join([verdict, *filter(None, marks)])


def worst(records: Sequence[Record]) -> Record:
    return min(records, key=lambda record: WORST_FIRST.index(record.verdict))


def machine_name(machine: Description) -> str:
    return ", ".join(filter(None, (machine["cpu"], machine["gpu"])))


def machine_labels(records: Sequence[Record]) -> dict[str, str]:
    ids = sorted({record.machine["id"] for record in records})
    return {machine: f"M{number}" for number, machine in enumerate(ids, 1)}


def keep_worst(groups: dict[K, list[Record]], limit: int) -> list[K]:
    """The keys in their own order, less the least alarming beyond the limit. Later ones win ties."""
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
        where = f"{record.device} ({machines[record.machine['id']]})" if len(machines) > 1 else record.device
        rows.setdefault((where, record.dtype, record.flags), []).append(record)
    ran = {key: row for key, row in rows.items() if any(record.verdict != "skipped" for record in row)}
    return ran or rows


def legend_of(records: Sequence[Record], shown: str) -> list[str]:
    legend = []
    if any(record.verdict in ("diverges", "rounding", "inconclusive") for record in records):
        legend.append("Figures are the largest absolute difference from eager.")
    if CONFIRMED in shown:
        legend.append(f"{CONFIRMED} Confirmed in a new interpreter with an empty cache.")
    if SAME_CODE in shown:
        legend.append(f"{SAME_CODE} This flag set had no effect: the generated code is the same as with default.")
    return legend


def build_grid(records: Sequence[Record], most_rows: int, most_columns: int) -> Grid:
    changed = changed_code(records)
    rows = rows_of(records)
    columns: dict[str, list[Record]] = {}
    for record in records:
        columns.setdefault(record.env, []).append(record)
    kept_rows = keep_worst(rows, most_rows)
    kept_columns = keep_worst(columns, most_columns)

    def cell(record: Record | None) -> Markdown:
        if record is None:
            return Markdown("")
        at_run_time = any(key.startswith(RUN_TIME_KEYS) for key in record.flag_set)
        return entry(record, changed.get((record.id, record.machine["id"])) is False and not at_run_time)

    body = []
    for key in kept_rows:
        by_env = {record.env: record for record in rows[key]}
        body.append([*key, *(cell(by_env.get(env)) for env in kept_columns)])
    shown = "".join(text for row in body for text in row[3:])
    dropped = {"row": len(rows) - len(kept_rows), "release": len(columns) - len(kept_columns)}
    return Grid(
        markdown.table(["device", "dtype", "flags", *kept_columns], body),
        legend_of(records, shown),
        [f"{words.count(number, name)} of the grid (the least alarming)" for name, number in dropped.items() if number],
    )
