"""summary.md: every repro, one row each."""

import collections
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.verdict import CLEAN, COMPARED, FAILING, INCOMPLETE, WORST_FIRST
from ..core.words import count
from ..results.expectations import is_surprise
from ..results.record import Record, Subject
from . import evidence, markdown, templates
from .conclusion import conclude
from .grid import keep_worst, machine_name, worst
from .markdown import Markdown

Results = Sequence[tuple[Subject, Sequence[Record]]]
SIZE_LIMIT = 1_000_000  # GitHub drops a step summary of more than 1 MiB.
COLUMNS = 16


def tally(records: Sequence[Record]) -> str:
    counts = collections.Counter(record.verdict for record in records)
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in WORST_FIRST if counts[verdict])


def overall(records: Sequence[Record]) -> Markdown:
    """The worst verdict among the cells that were tried."""
    tried = [record for record in records if record.verdict != "skipped"] or records
    if not tried:
        return Markdown("")
    verdict = worst(tried).verdict
    share = sum(record.verdict == verdict for record in tried)
    part = f" {share}/{len(tried)}" if share < len(tried) and verdict not in CLEAN else ""
    return Markdown(f"**{verdict}**{part}" if verdict in FAILING else f"{verdict}{part}")


def by_release(records: Sequence[Record]) -> dict[str, list[Record]]:
    columns: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.release_order):
        columns.setdefault(record.env, []).append(record)
    return columns


def headline(results: Results) -> str:
    failing = sum(any(record.verdict in FAILING for record in records) for _, records in results)
    new = sum(any(is_surprise(record, subject.meta.expected) for record in records) for subject, records in results)
    open_cells = sum(record.verdict in INCOMPLETE for _, records in results for record in records)
    text = f"{failing or 'None'} of {count(len(results), 'repro')} diverged or crashed"
    if failing:
        text += f", {new} of them unexpectedly" if new else ", all as their repro.yaml declares"
    if not any(record.verdict in COMPARED for _, records in results for record in records):
        text = "Nothing was compared"
    return f"{text}{'; ' + count(open_cells, 'cell') + ' gave no answer' if open_cells else ''}."


def render_summary(results: Results, project: Path, pages: Mapping[str, str] | None = None) -> str:
    """`pages` has the file name of each repro's report. Without it there are no links."""
    everything = [record for _, records in results for record in records]
    columns = by_release(everything)
    envs = keep_worst(columns, COLUMNS)
    rows = []
    for subject, records in sorted(results, key=lambda result: WORST_FIRST.index(worst(result[1]).verdict) > 1):
        name = markdown.text(subject.name)
        label = Markdown(f"[{name}]({urllib.parse.quote(subject.name)}/{pages[subject.name]})") if pages else name
        by_env = collections.defaultdict(list)
        for record in records:
            by_env[record.env].append(record)
        rows.append([label, *(overall(by_env[env]) for env in envs), conclude(subject, records)])
    machines = {record.machine["id"]: record.machine for record in everything}
    shown = len(rows)
    while True:
        dropped = {"repro": len(rows) - shown, "release": len(columns) - len(envs)}
        page = templates.render(
            "summary.md.j2",
            project,
            headline=headline(results),
            table=markdown.table(["repro", *envs, "conclusion"], rows[:shown]),
            tally=f"{count(len(everything), 'cell')}: {tally(everything)}.",
            not_run=evidence.not_run(everything)[:20],
            machines=[(machine_name(m), m.get("vector"), m.get("compiler")) for m in list(machines.values())[:20]],
            left_out=[count(number, noun) for noun, number in dropped.items() if number],
        )
        if len(page.encode("utf-8", "replace")) <= SIZE_LIMIT or not shown:
            return page
        shown //= 2
