"""Where in the program the two sides part by more than rounding."""

from dataclasses import replace

from ..cells.cell import Cell
from ..core.evidence import Output
from ..core.failure_key import FailureKey
from ..core.jobs import Step
from ..errors import ReproMatrixError
from ..results.findings import Location
from .experiments import Experiments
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


def first_wrong_step(experiments: Experiments) -> Step | None:
    """Returning intermediates changes fusion, so what they show counts only if the failure survives it."""
    faults = experiments.record.evidence.faults
    if not faults or faults[0].role != "output":
        return None
    try:
        traced = trace(experiments.runner, experiments.cell, faults[0].call)
        outputs = measure_intermediates(experiments, traced)
    except ReproMatrixError:  # The minimiser meets the same obstacle, and names it.
        return None
    behind = traced.names_behind(faults[0])
    wrong = {name: output for name, output in outputs.items() if output.is_fault and name in behind}
    keys = [FailureKey.of_fault(wrong[name]) for name in traced.data.outputs if name in wrong]
    if experiments.record.failure_key not in keys:
        return None
    return next(step for step in traced.steps if wrong.keys() & step.defines)


def failing_part(experiments: Experiments) -> tuple[list[Step], Cell, str]:
    """Its steps, a cell that runs them, and both in words."""
    if step := first_wrong_step(experiments):
        text = f"The two sides first part at {mention(step)}; the failure survives returning every intermediate."
        return [step], experiments.cell, text
    minimiser = Minimiser(experiments, steps_only=True)
    reduction = smallest_part(minimiser)
    if reduction is None:
        text = f"No single operation can be named: {minimiser.untraceable}."
        return [], experiments.cell, f"{text} `repromatrix minimize` cuts the source instead."
    assert minimiser.traced is not None
    steps = minimiser.traced.kept(reduction)
    listed = ", ".join(map(mention, steps[:8]))
    if len(steps) > 1:
        listed = f"these {len(steps)} operations together: {listed}"
    return steps, minimiser.make(reduction), f"The smallest part that fails alike, given its real inputs, is {listed}."


def locate_failure(experiments: Experiments) -> Location:
    steps, cell, text = failing_part(experiments)
    runner = experiments.runner
    shown, code = runner.measure(cell, runner.cell_task(cell, watch=True))
    fault = next(iter(shown.evidence.faults), None)
    return location(steps, text, kernel_of(code, [step.operator for step in steps], fault))
