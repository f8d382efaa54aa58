"""Where in the program the two sides part by more than rounding."""

from dataclasses import replace
from typing import Any

from ..errors import ReproMatrixError
from ..verdicts.judge import is_fault
from .drafts import Draft, Trace, trace
from .experiments import Experiments, fault_kind, faults
from .kernels import kernel_of
from .minimize import Minimiser


def place(step: dict[str, Any]) -> dict[str, Any]:
    return {"op": step["operator"], "line": step["line"], "source": step["source"]}


def mention(step: dict[str, Any]) -> str:
    return f"{step['operator']} (model.py line {step['line']})" if step["line"] else str(step["operator"])


def look(experiments: Experiments, traced: Trace) -> dict[str, dict[str, Any]]:
    """Run the program with every intermediate as an output, and return the figures of each by name."""
    names = tuple(name for step in traced.steps for name in step["defines"])
    return experiments.look(traced, replace(traced.whole(experiments.cell.settings), outputs=names))


def smallest_part(minimiser: Minimiser) -> Draft | None:
    if not minimiser.start_from_trace():
        return None
    minimiser.shrink_steps()
    return minimiser.best


def locate_failure(experiments: Experiments) -> dict[str, Any]:
    """Looking at intermediates changes fusion, so what a look shows counts only if the failure survives it."""
    runner, record = experiments.runner, experiments.record
    found, cell = faults(record), experiments.cell
    steps: list[dict[str, Any]] = []
    if found and found[0]["role"] == "output":
        try:
            traced = trace(runner, cell, found[0]["call"])
            seen = {name: output for name, output in look(experiments, traced).items() if is_fault(output)}
            if any(name in seen and fault_kind(seen[name]) == fault_kind(found[0]) for name in traced.data["outputs"]):
                steps = [next(step for step in traced.steps if seen.keys() & set(step["defines"]))]
                text = (
                    f"The two sides first part at {mention(steps[0])}; "
                    "the failure survives returning every intermediate."
                )
        except ReproMatrixError:
            pass  # The minimiser meets the same obstacle, and names it.
    if not steps:
        minimiser = Minimiser(experiments, steps_only=True)
        if (draft := smallest_part(minimiser)) is None:
            text = (
                f"No single operation can be named: {minimiser.untraceable}. "
                "`repromatrix minimize` cuts the source instead."
            )
        else:
            assert minimiser.traced is not None
            steps, cell = minimiser.traced.kept(draft), minimiser.make(draft)
            together = f"these {len(steps)} operations together: " if len(steps) > 1 else ""
            text = (
                "The smallest part that fails alike, given its real inputs, "
                f"is {together}{', '.join(map(mention, steps[:8]))}."
            )
    operators = [step["operator"] for step in steps]
    shown, code = runner.measure(cell, watch_code=True)
    return {
        "ops": operators,
        "places": list(map(place, steps)),
        "where": text,
        "kernel": kernel_of(code, operators, next(iter(faults(shown)), None)),
    }
