"""runs.html: two whole runs as pictures, on one page that loads nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core import curves
from ...core.run_words import PHASES
from ...core.serial import Json
from ...core.whole_runs import ModuleDifference, RunsEvidence
from ...core.words import number
from . import templates
from .runs_table import table_rows

LEFT, RIGHT, TOP, BOTTOM = 60, 630, 10, 210  # Of a chart's area, in the units of its picture.
MOST_POINTS = 1000
MOST_MODULES = 200
SMALLEST_ERROR = 1e-10
Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Scale:
    """From values to places in the picture."""

    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def __call__(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        measure = math.log if self.is_logarithmic else float
        span = measure(self.high) - measure(self.low)
        fraction = (measure(value) - measure(self.low)) / span if span else 0.5
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.is_logarithmic:
            middle = math.sqrt(self.low) * math.sqrt(self.high)
        else:
            middle = (self.low + self.high) / 2
        return [(self(value), number(value, 3)) for value in (self.low, middle, self.high)]


def points_of(figures: Sequence[float | None]) -> Points:
    points = [(index, figure) for index, figure in enumerate(figures) if figure is not None]
    finite = [point for point in points if math.isfinite(point[1])]
    return finite[:-1][:: math.ceil(len(finite) / MOST_POINTS) or 1] + finite[-1:]


def chart(title: str, lines: dict[str, Points], low: Points, high: Points, is_gap: bool) -> Json:
    """`low` and `high` are the edges of the band."""
    points = [point for line in lines.values() for point in line]
    if is_gap:  # Its scale is logarithmic, and also holds the band.
        values = [value for _, value in points + high if value]
    else:
        values = [value for _, value in points]
    least, most = min(values), max(values)
    is_logarithmic = least > 0 and (is_gap or most > 100 * least)
    x = Scale(0, max(index for index, _ in points), LEFT, RIGHT)
    y = Scale(least, most, BOTTOM, TOP, is_logarithmic)

    def path(line: Points) -> str:
        return " ".join(f"{x(index)},{y(value)}" for index, value in line)

    return {
        "title": title,
        "lines": {name: path(line) for name, line in lines.items()},
        "band": path([*high, *reversed(low)]),
        "ticks": y.ticks(),
        "last": int(x.high),
    }


def charts_of(evidence: RunsEvidence) -> list[Json]:
    before, after = evidence.before.curve, evidence.after.curve
    lines = {"before": points_of(before.figures), "after": points_of(after.figures)}
    if not all(lines.values()):
        return []
    band = evidence.band
    banded = [(index, value) for index, value in lines["before"] if index < len(band)]
    low = [(index, value - band[index]) for index, value in banded]
    high = [(index, value + band[index]) for index, value in banded]
    what = "The loss at each backward pass" if before.is_loss else "The RMS of each call's result"
    found = [chart(what, lines, low, high, is_gap=False)]

    gaps = points_of(curves.distances(before, after))
    if any(gap for _, gap in gaps):
        widths = points_of(band[: gaps[-1][0] + 1])
        floor = [(index, 0.0) for index, _ in widths]
        found.append(chart("The distance between the two", {"gap": gaps}, floor, widths, True))
    return found


def module_rows(modules: Sequence[ModuleDifference], conceal: Callable[[str], str]) -> list[Json]:
    """They are in the order in which they first differed. Of too many, the nearest to their bounds
    are kept.
    """

    def nearness(one: ModuleDifference) -> float:
        return math.inf if one.is_fault else one.difference / (one.bound or 1)

    kept = set(sorted(modules, key=nearness, reverse=True)[:MOST_MODULES])
    percent = Scale(SMALLEST_ERROR, 1, 0, 100, is_logarithmic=True)
    return [
        {
            "module": conceal(one.module),
            "phase": PHASES[one.phase].removeprefix("the "),
            "difference": one.difference,
            "bound": one.bound,
            "is_fault": one.is_fault,
            "place": percent(one.difference),
            "width": percent(one.bound),
        }
        for one in modules
        if one in kept
    ]


def render_runs_page(
    summary: Json, evidence: RunsEvidence, conceal: Callable[[str], str], project: Path
) -> str:
    """`summary` is the comparison's JSON, in which nothing is private."""
    in_step = evidence.in_step
    return templates.render(
        "runs.html.j2",
        project,
        summary=summary,
        charts=charts_of(evidence),
        modules=module_rows(in_step.modules if in_step else [], conceal),
        table=table_rows(evidence),
        area={"left": LEFT, "right": RIGHT, "bottom": BOTTOM},
    )
