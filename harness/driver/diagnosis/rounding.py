"""Where a rounding difference starts, what amplifies it, and which operation decides its size in
the result.
"""

from dataclasses import replace

from ...core import words
from ...core.evidence import Differences, Output
from ...core.jobs import Step
from ..errors import NoAnswer, ReproMatrixError
from ..results.findings import Location
from ..results.record import Record
from .experiments import Experiments
from .locate import location, measure_intermediates, mention
from .reductions import Trace, trace

GROWTH = 2.0  # An operation that makes a difference this much larger is said to amplify it.
MOST = 0.5  # A part of the program accounts for a result's difference if it makes this share of it.
Figures = dict[str, Output]
Finding = tuple[list[Step], str]


def relative_difference(found: Differences) -> float:
    return (found.rms_difference or 0) / (found.spread or found.magnitude or 1)


def size_of(seen: Figures, names: list[str]) -> float:
    """The largest difference among these values, against each one's own spread."""
    figures = (seen[name].differences for name in names if name in seen)
    return max(map(relative_difference, filter(None, figures)), default=0.0)


def follow_difference(traced: Trace, seen: Figures, role: str) -> Finding:
    """Follow the difference through a run that returned every intermediate."""

    def size(names: list[str]) -> float:
        return size_of(seen, names)

    if not size(traced.data.outputs):
        cause = "the backward pass, a mutation or fusion" if role != "output" else "fusion"
        return (
            [],
            "With every intermediate returned the results are equal, "
            f"so the difference comes from {cause}.",
        )
    starts = [step for step in traced.steps if size(step.defines) and not size(step.uses)]
    text = (
        f"The difference starts at {mention(starts[0])}, where it is "
        f"{words.number(size(starts[0].defines))} times the standard deviation of the values"
    )
    text += (
        f". New differences also start at {', '.join(map(mention, starts[1:4]))}"
        if starts[1:]
        else ""
    )
    growth = [(size(s.defines) / size(s.uses), s) for s in traced.steps if size(s.uses)]
    factor, amplifier = max(growth, key=lambda entry: entry[0], default=(1.0, starts[0]))
    text += (
        f". Further on, {mention(amplifier)} amplifies it most, {factor:.2g} times"
        if factor >= GROWTH
        else ". No single operation doubles it"
    )
    steps = [starts[0], amplifier] if factor >= GROWTH else starts[:1]
    return (
        steps,
        f"{text}. In the results it is {words.number(size(traced.data.outputs))} times "
        "their standard deviation.",
    )


def deciding_step(experiments: Experiments, traced: Trace) -> Finding:
    """The first difference need not be the one that matters, so find how late the program can start
    and still differ.

    Each tail takes eager's recorded values and returns only results, so it is fused as the program
    is.
    """
    whole = traced.whole(experiments.cell.settings)
    steps = traced.steps

    def tail(start: int, results: list[str]) -> Figures:
        seen = experiments.measure_outputs(
            traced, replace(whole, steps=whole.steps[start:], outputs=tuple(results))
        )
        if seen.keys() != set(results):
            raise NoAnswer("a part of the program does not run alone")
        return seen

    made_at = {name: index for index, step in enumerate(steps) for name in step.defines}
    if not (
        results := list(dict.fromkeys(name for name in traced.data.outputs if name in made_at))
    ):
        return [], ""
    seen = tail(0, results)
    result = max(results, key=lambda name: size_of(seen, [name]))
    if not (full := size_of(seen, [result])):
        return [], ""
    early = 0
    late = made_at[result] + 1
    shares = {early: 1.0, late: 0.0}
    while late - early > 1:
        start = (early + late) // 2
        shares[start] = (
            size_of(tail(start, [name for name in results if made_at[name] >= start]), [result])
            / full
        )
        early, late = (start, late) if shares[start] >= MOST else (early, start)
    name = mention(steps[early])
    if shares[late] < MOST * shares[early]:
        lead = f"Most of the difference in the result comes from {name}."
    else:
        lead = f"Several operations add to the difference, among them {name}."
    found = (
        f"{shares[early]:.0%} of the difference remains. If it starts after it, "
        f"{shares[late]:.0%} remains."
    )
    return [
        steps[early]
    ], f"{lead} If the compiled program starts there, from eager's values, {found}"


def locate_rounding(experiments: Experiments, record: Record) -> Location:
    largest = words.largest_difference(record.evidence.outputs)
    findings: list[Finding] = []
    steps: list[Step] = []
    try:
        traced = trace(experiments.measurer.jobs, experiments.cell, largest.call)
        steps = traced.steps
        findings.append(
            follow_difference(traced, measure_intermediates(experiments, traced), largest.role)
        )
        if largest.role == "output":
            findings.append(deciding_step(experiments, traced))
    except ReproMatrixError as error:
        findings.append(
            (
                [],
                f"{'What causes most of it' if findings else 'Where it starts'} is unknown, "
                f"because {error}.",
            )
        )
    named = [step for step in steps if any(step in found for found, _ in findings)]
    return location(named, " ".join(text for _, text in findings if text))
