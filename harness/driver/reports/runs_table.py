"""What else differs between two whole runs, side by side. Times and memory decide nothing."""

import itertools
import statistics

from ...core.evidence import Evidence
from ...core.judge.whole_runs import compiled_share
from ...core.whole_runs import FreeRun, RunsEvidence
from ...core.words import number, share

Figures = dict[str, float | None]
MEGABYTE = 1e6
LABELS = {
    "compiled_share": "share compiled",
    "graph_breaks": "graph breaks",
    "recompiles": "recompiles",
    "compile_seconds": "compile time",
    "step_seconds": "step time",
    "peak_memory": "peak memory",
}


def step_seconds(run: FreeRun) -> float | None:
    """Returns the median, without the first step, which compiles."""
    ends = run.step_ends
    steps = [run.events[start + 1 : end + 1] for start, end in itertools.pairwise(ends)]
    times = [sum(event.seconds for event in step) for step in steps]
    return round(statistics.median(times), 6) if times else None


def figures_of(run: FreeRun, compiled: Evidence | None) -> Figures:
    last = run.events[-1] if run.events and run.compiles else None
    return {
        "compiled_share": compiled_share(compiled),
        "graph_breaks": run.compilation.graph_breaks if run.compilation else None,
        "recompiles": last.recompiles if last else None,
        "compile_seconds": last.compile_seconds if last else None,
        "step_seconds": step_seconds(run),
        "peak_memory": run.peak_memory or None,
    }


def side_figures(evidence: RunsEvidence) -> tuple[Figures, Figures]:
    return (
        figures_of(evidence.before, evidence.compiled_before),
        figures_of(evidence.after, evidence.compiled_after),
    )


def in_words(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    if key == "compiled_share":
        return share(value) if value else "none"
    if key == "peak_memory":
        return f"{value / MEGABYTE:,.0f} MB"
    if key.endswith("seconds"):
        return f"{number(value, 3)} s" if value >= 1 else f"{number(value * 1000, 3)} ms"
    return f"{value:,}"


def table_rows(evidence: RunsEvidence) -> list[list[str]]:
    """The first row is the header. A figure that neither side has is left out."""
    before, after = side_figures(evidence)
    rows = [
        [label, in_words(key, before[key]), in_words(key, after[key])]
        for key, label in LABELS.items()
        if before[key] is not None or after[key] is not None
    ]
    has_run = evidence.before.events and evidence.after.events
    return [["", evidence.before.name, evidence.after.name], *rows] if has_run else []


def as_text(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
