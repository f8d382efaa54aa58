"""What `run` ends with."""

import collections
from collections.abc import Sequence

from ...core.verdict import CLEAN, FAILING, INCOMPLETE, WORST_FIRST
from ...core.words import count
from ..results.expectations import declared
from ..results.record import Record
from .conclusion import conclude
from .grid import by_release, keep_worst
from .summary import Results, overall

COLUMNS = 6


def sentences(results: Results) -> list[str]:
    lines = []
    for subject, records in results:
        lines.append(f"{subject.name}: {conclude(subject, records)}")
        failing, rounding = (
            [r for r in records if r.verdict in kinds] for kinds in (FAILING, {"rounding"})
        )
        unanswered = [r for r in records if r.verdict in INCOMPLETE and len(records) > 1]
        varied = [
            record for record in records if record.evidence.variants and record.verdict in CLEAN
        ]
        lines += [
            f"  {record.id}: {record.reason}"
            for record in (failing or rounding or varied)[-1:] + unanswered[:1]
        ]
    return lines


def grid(results: Results) -> list[str]:
    columns = by_release([record for _, records in results for record in records])
    envs = keep_worst(columns, COLUMNS)
    rows = [["", *envs]]
    for subject, records in results:
        rows.append(
            [
                subject.name,
                *(overall([r for r in records if r.env == env]).replace("**", "") for env in envs),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + (
        [f"and {count(len(columns) - len(envs), 'release')} more"]
        if len(envs) < len(columns)
        else []
    )


def findings(results: Results) -> list[str]:
    """One cell of each repro and verdict: the newest."""
    groups: dict[str, list[str]] = {
        "Unexpected:": [],
        "No answer:": [],
        "As repro.yaml declares:": [],
    }
    unexpected, unanswered, expected = groups.values()
    for subject, records in results:
        alike = collections.defaultdict(list)
        for record in (record for record in records if record.verdict in FAILING | INCOMPLETE):
            alike[record.verdict, declared(subject.meta.expected, record) == record.verdict].append(
                record
            )
        for (verdict, foreseen), found in sorted(
            alike.items(), key=lambda item: WORST_FIRST.index(item[0][0])
        ):
            more = f" (and {count(len(found) - 1, 'more cell')})" if len(found) > 1 else ""
            if foreseen:
                expected.append(f"  {found[-1].id}{more} {verdict}")
            else:
                line = f"  {found[-1].id}{more} {verdict}: {found[-1].reason}"
                (unexpected if verdict in FAILING else unanswered).append(line)
    return [line for title, lines in groups.items() if lines for line in (title, *lines)]


def skipped(records: Sequence[Record]) -> list[str]:
    reasons = collections.Counter(
        record.reason for record in records if record.verdict == "skipped"
    )
    lines = [f"  {count(number, 'cell')}: {reason}" for reason, number in reasons.most_common(3)]
    if rest := sum(number for _, number in reasons.most_common()[3:]):
        lines.append(f"  {count(rest, 'cell')} for other reasons.")
    return ["Skipped:", *lines] if lines else []


def render_terminal(results: Results, verbose: bool) -> list[str]:
    """One repro needs no grid."""
    if len(results) < 2:
        return sentences(results)
    last = skipped([record for _, records in results for record in records])
    return [
        *([*sentences(results), ""] if verbose else []),
        *grid(results),
        "",
        *findings(results),
        *last,
    ]
