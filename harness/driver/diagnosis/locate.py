"""Where in the program the two sides part by more than rounding."""

from dataclasses import dataclass, replace

from ...core.evidence import Output
from ...core.jobs import Step
from ..cells.cell import Cell
from ..results.findings import Location
from .experiments import Experiments
from .kernels import kernel_of
from .minimize import Minimiser
from .reductions import Reduction, Trace


def location(steps: list[Step], where: str, kernel: str | None = None) -> Location:
    return {
        "ops": [step.operator for step in steps],
        "places": [
            {"op": step.operator, "line": step.line, "source": step.source} for step in steps
        ],
        "where": where,
        "kernel": kernel,
    }


def mention(step: Step) -> str:
    return f"{step.operator} (line {step.line} of model.py)" if step.line else step.operator


def measure_intermediates(experiments: Experiments, traced: Trace) -> dict[str, Output]:
    """Run the program with every intermediate as an output,
    and return the figures of each by name.
    """
    names = tuple(name for step in traced.steps for name in step.defines)
    return experiments.measure_outputs(
        traced, replace(traced.whole(experiments.cell.settings), outputs=names)
    )


@dataclass(frozen=True)
class FailingPart:
    steps: list[Step]
    cell: Cell  # It runs them, and fails.
    text: str


def part_of(minimiser: Minimiser, reduction: Reduction) -> FailingPart:
    cell = minimiser.make(reduction)
    if reduction.source is not None:
        inside = (
            f" The failure also shows in {minimiser.submodule} alone."
            if minimiser.submodule
            else ""
        )
        return FailingPart(
            [], cell, f"No operator can be named, because {minimiser.untraceable}.{inside}"
        )
    assert minimiser.traced is not None
    steps = minimiser.traced.kept(reduction)
    if len(steps) == 1:
        return FailingPart(steps, cell, f"The failure shows with {steps[0].operator} alone.")
    listed = ", ".join(step.operator for step in steps[:8])
    return FailingPart(
        steps,
        cell,
        f"The smallest part that was found to fail has {len(steps)} operations: {listed}.",
    )


def failing_part(experiments: Experiments) -> FailingPart:
    minimiser = Minimiser(
        Experiments(experiments.measurer, experiments.cell, experiments.record), steps_only=True
    )
    minimiser.experiments.use_first_backend()
    if minimiser.start_from_trace():
        minimiser.shrink_steps()
        return part_of(minimiser, minimiser.best)
    text = (
        f"No operator can be named, because {minimiser.untraceable}. "
        "`repromatrix minimize` shrinks the source instead."
    )
    return FailingPart([], experiments.cell, text)


def locate_failure(experiments: Experiments, part: FailingPart | None) -> Location:
    """The kernel is that of the smallest failing part, so that little in it is innocent."""
    part = part or failing_part(experiments)
    measurer = experiments.measurer
    shown, code = measurer.experiment(part.cell, measurer.jobs.cell_task(part.cell, watch=True))
    fault = next(iter(shown.evidence.faults), None)
    return location(
        part.steps, part.text, kernel_of(code, [step.operator for step in part.steps], fault)
    )
