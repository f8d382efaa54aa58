"""Where a rounding difference starts, what amplifies it, and which operation decides its size in the result."""

from dataclasses import replace
from typing import Any

from ..errors import NoAnswer, ReproMatrixError
from ..results.record import Record
from ..verdicts import words
from .drafts import Trace, trace
from .experiments import Experiments
from .locate import look, mention, place

GROWTH = 2.0  # An operation that makes a difference this much larger is said to amplify it.
MOST = 0.5  # A part of the program accounts for a result's difference if it makes this share of it.
Figures = dict[str, dict[str, Any]]
Finding = tuple[list[dict[str, Any]], str]


def size_of(seen: Figures, names: list[str]) -> float:
    """The largest difference among these values, against each one's own spread."""
    outputs = (seen[name] for name in names if name in seen)
    return max(
        ((o.get("rms_difference") or 0) / (o.get("spread") or o.get("magnitude") or 1) for o in outputs), default=0.0
    )


def course(traced: Trace, seen: Figures, role: str) -> Finding:
    """Follow the difference through a run that returned every intermediate."""

    def size(names: list[str]) -> float:
        return size_of(seen, names)

    if not size(traced.data["outputs"]):
        cause = "the backward pass, a mutation or fusion" if role != "output" else "fusion"
        return [], f"With every intermediate returned the results are equal, so the difference comes from {cause}."
    starts = [step for step in traced.steps if size(step["defines"]) and not size(step["uses"])]
    text = (
        f"The difference starts at {mention(starts[0])}, at "
        f"{words.number(size(starts[0]['defines']))} of its values' spread"
    )
    text += f", and afresh at {', '.join(map(mention, starts[1:4]))}" * bool(starts[1:])
    growth = [(size(s["defines"]) / size(s["uses"]), s) for s in traced.steps if size(s["uses"])]
    factor, amplifier = max(growth, key=lambda entry: entry[0], default=(1.0, starts[0]))
    text += (
        f". Further on, {mention(amplifier)} amplifies it most, {factor:.2g} times"
        if factor >= GROWTH
        else ". No single operation doubles it"
    )
    steps = [starts[0], amplifier] if factor >= GROWTH else starts[:1]
    return steps, f"{text}; in the results it is {words.number(size(traced.data['outputs']))}."


def decider(experiments: Experiments, traced: Trace) -> Finding:
    """The first difference need not be the one that matters, so find how late the program can start and still differ.

    Each tail takes eager's recorded values and returns only results, so it is fused as the program is.
    """
    whole, steps = traced.whole(experiments.cell.settings), traced.steps

    def tail(start: int, results: list[str]) -> Figures:
        seen = experiments.look(traced, replace(whole, steps=whole.steps[start:], outputs=tuple(results)))
        if seen.keys() != set(results):
            raise NoAnswer("a part of the program does not run alone")
        return seen

    made_at = {name: index for index, step in enumerate(steps) for name in step["defines"]}
    if not (results := list(dict.fromkeys(name for name in traced.data["outputs"] if name in made_at))):
        return [], ""
    seen = tail(0, results)
    result = max(results, key=lambda name: size_of(seen, [name]))
    if not (full := size_of(seen, [result])):
        return [], ""
    early, late = 0, made_at[result] + 1
    shares = {early: 1.0, late: 0.0}
    while late - early > 1:
        start = (early + late) // 2
        shares[start] = size_of(tail(start, [name for name in results if made_at[name] >= start]), [result]) / full
        early, late = (start, late) if shares[start] >= MOST else (early, start)
    name = mention(steps[early])
    if shares[late] < MOST * shares[early]:
        lead = f"What decides the result is {name}: starting there"
    else:
        lead = f"Several operations add to it: starting at {name}"
    found = f"gives {shares[early]:.0%} of the difference, and starting after it {shares[late]:.0%}"
    return [steps[early]], f"{lead} from eager's values {found}."


def locate_rounding(experiments: Experiments, record: Record) -> dict[str, Any]:
    telling = words.most_telling(record.evidence["outputs"])
    findings: list[Finding] = []
    steps: list[dict[str, Any]] = []
    try:
        traced = trace(experiments.runner, experiments.cell, telling["call"])
        steps = traced.steps
        findings.append(course(traced, look(experiments, traced), telling["role"]))
        if telling["role"] == "output":
            findings.append(decider(experiments, traced))
    except ReproMatrixError as error:
        findings.append(([], f"{'What decides the result' if findings else 'Where it starts'} is unknown: {error}."))
    named = [step for step in steps if any(step in found for found, _ in findings)]
    return {
        "ops": [step["operator"] for step in named],
        "places": list(map(place, named)),
        "where": " ".join(text for _, text in findings if text),
        "kernel": None,
    }
