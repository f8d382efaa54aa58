"""summary.md: every repro, one row each."""

import collections
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...core.verdict import CLEAN, COMPARED, FAILING, INCOMPLETE, WORST_FIRST
from ...core.words import count, sentences
from ..results.expectations import is_surprise
from ..results.record import Record, Subject
from . import evidence, markdown, templates
from .advice import patch_notes
from .conclusion import limitations_in, missing_device
from .grid import by_release, keep_worst, machine_row, worst
from .markdown import Markdown
from .title import symptom

Results = Sequence[tuple[Subject, Sequence[Record]]]
SIZE_LIMIT = 1_000_000  # GitHub drops a step summary of more than 1 MiB.
COLUMNS = 16
MISSING_DEVICE = "‡"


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
    part = (
        f" in {share} of {len(tried)} cells" if share < len(tried) and verdict not in CLEAN else ""
    )
    return Markdown(f"**{verdict}**{part}" if verdict in FAILING else f"{verdict}{part}")


def headline(results: Results) -> str:
    failing = sum(any(record.verdict in FAILING for record in records) for _, records in results)
    new = sum(
        any(is_surprise(record, subject.meta.expected) for record in records)
        for subject, records in results
    )
    open_cells = sum(record.verdict in INCOMPLETE for _, records in results for record in records)
    text = f"{failing or 'None'} of {count(len(results), 'repro')} diverged or crashed"
    if failing:
        text += f", {new} of them unexpectedly" if new else ", all as their repro.yaml declares"
    if not any(record.verdict in COMPARED for _, records in results for record in records):
        text = "Nothing was compared"
    return sentences(text, f"{count(open_cells, 'cell')} gave no answer" if open_cells else None)


def remark(subject: Subject, records: Sequence[Record]) -> str:
    """What a repro's verdicts do not say."""
    if failing := [record for record in records if record.verdict in FAILING]:
        confirmations = {record.confirmed for record in failing}
        is_flaky = False in confirmations and True not in confirmations
        variants = failing[-1].evidence.variants
        condition = f" with {variants.shown}" if variants and variants.shown else ""
        return sentences(
            f"It {symptom(failing[-1])}{condition}", "That is flaky" if is_flaky else None
        )
    return sentences(*limitations_in([record for record in records if record.verdict in CLEAN])[:1])


def missing_devices(results: Results) -> list[str]:
    by_device = collections.defaultdict(list)
    for subject, records in results:
        if device := missing_device(subject, records):
            by_device[device].append(subject.name)
    return [
        f"{MISSING_DEVICE} marks {count(len(names), 'repro')} reported on {device}, "
        "which did not run here. "
        f"A pass on another device does not rule out a bug on {device}."
        for device, names in by_device.items()
    ]


def render_summary(results: Results, project: Path, pages: Mapping[str, str] | None = None) -> str:
    """`pages` has the file name of each repro's report. Without it there are no links."""
    everything = [record for _, records in results for record in records]
    columns = by_release(everything)
    envs = keep_worst(columns, COLUMNS)
    rows = []
    for subject, records in sorted(
        results, key=lambda result: WORST_FIRST.index(worst(result[1]).verdict) > 1
    ):
        name = markdown.text(subject.name)
        label = (
            Markdown(f"[{name}]({urllib.parse.quote(subject.name)}/{pages[subject.name]})")
            if pages
            else name
        )
        by_env = collections.defaultdict(list, by_release(records))
        if missing_device(subject, records):
            label = markdown.join([label, MISSING_DEVICE])
        rows.append([label, *(overall(by_env[env]) for env in envs), remark(subject, records)])
    machines = {record.machine["id"]: record.machine for record in everything}
    shown = len(rows)
    while True:
        dropped = {"repro": len(rows) - shown, "release": len(columns) - len(envs)}
        counted = f"Of {count(len(everything), 'cell')}, the verdicts are: {tally(everything)}."
        not_run = evidence.not_run(everything, lambda record: record.id)
        left_out = [count(number, noun) for noun, number in dropped.items() if number]
        page = templates.render(
            "summary.md.j2",
            project,
            headline=headline(results),
            table=markdown.table(["repro", *envs, "what goes wrong"], rows[:shown]),
            tally=counted,
            notes=[*missing_devices(results), *patch_notes(everything)],
            not_run=not_run[:20],
            machines=list(map(machine_row, machines.values()))[:20],
            left_out=left_out,
        )
        if len(page.encode("utf-8", "replace")) <= SIZE_LIMIT or not shown:
            return page
        shown //= 2
