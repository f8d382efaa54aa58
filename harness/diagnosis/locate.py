"""Where in the program the two sides part by more than rounding."""

from dataclasses import replace

from ..core.evidence import Output
from ..core.jobs import Step
from ..errors import ReproMatrixError
from ..results.findings import Location
from .experiments import Experiments, fault_kind
from .kernels import kernel_of
from .minimize import Minimiser
from .reductions import Reduction, Trace, trace


def location(steps: list[Step], where: str, kernel: str | None = None) -> Location:
    return {
        "ops": [step.operator for step in steps],
        "places": [{"op": step.operator, "line": step.line, "source": step.source} for step in steps],
        "where": where,
        "kernel": kernel,
    }


def mention(step: Step) -> str:
    return f"{step.operator} (model.py line {step.line})" if step.line else step.operator


def measure_intermediates(experiments: Experiments, traced: Trace) -> dict[str, Output]:
    """Run the program with every intermediate as an output, and return the figures of each by name."""
    names = tuple(name for step in traced.steps for name in step.defines)
    return experiments.measure_outputs(traced, replace(traced.whole(experiments.cell.settings), outputs=names))


def smallest_part(minimiser: Minimiser) -> Reduction | None:
    if not minimiser.start_from_trace():
        return None
    minimiser.shrink_steps()
    return minimiser.best


def locate_failure(experiments: Experiments) -> Location:
    """Returning intermediates changes fusion, so what they show counts only if the failure survives it."""
    runner, record = experiments.runner, experiments.record
    found, cell = record.evidence.faults, experiments.cell
    steps: list[Step] = []
    if found and found[0].role == "output":
        try:
            traced = trace(runner, cell, found[0].call)
            seen = {
                name: output for name, output in measure_intermediates(experiments, traced).items() if output.is_fault
            }
            if any(name in seen and fault_kind(seen[name]) == fault_kind(found[0]) for name in traced.data.outputs):
                steps = [next(step for step in traced.steps if seen.keys() & set(step.defines))]
                text = (
                    f"The two sides first part at {mention(steps[0])}; "
                    "the failure survives returning every intermediate."
                )
        except ReproMatrixError:
            pass  # The minimiser meets the same obstacle, and names it.
    if not steps:
        minimiser = Minimiser(experiments, steps_only=True)
        if (reduction := smallest_part(minimiser)) is None:
            text = (
                f"No single operation can be named: {minimiser.untraceable}. "
                "`repromatrix minimize` cuts the source instead."
            )
        else:
            assert minimiser.traced is not None
            steps, cell = minimiser.traced.kept(reduction), minimiser.make(reduction)
            together = f"these {len(steps)} operations together: " if len(steps) > 1 else ""
            text = (
                "The smallest part that fails alike, given its real inputs, "
                f"is {together}{', '.join(map(mention, steps[:8]))}."
            )
    shown, code = runner.measure(cell, runner.cell_task(cell, watch=True))
    fault = next(iter(shown.evidence.faults), None)
    return location(steps, text, kernel_of(code, [step.operator for step in steps], fault))
