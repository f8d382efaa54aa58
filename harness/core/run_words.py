"""The sentences in which two whole runs are compared."""

from typing import Optional

from . import curves, words
from .evidence import Ending
from .verdict import Verdict
from .whole_runs import (
    FreeRun,
    InStep,
    OperatorWorkaround,
    Origin,
    Phase,
    Remedy,
    RunDifference,
    RunsEvidence,
)
from .words import count, number, sentences

PHASES: dict[Phase, str] = {
    "initial state": "the initial state",
    "data": "the data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
}
HOW_IT_DIFFERS = {
    "values": "differs by more than rounding",
    "form": "has another shape or dtype",
    "setting": "differs",
    "random numbers": "is made of other random numbers",
    "undecided": "differs, and it is not known whether rounding explains that",
}
NO_STEP = (
    "No step was found, so nothing was compared. A step is an optimizer's, or a call of a module "
    "or of a compiled function, in the main thread of the script's own process."
)
DISTRIBUTED = "The script uses torch.distributed, and such runs cannot be compared as a whole."
NOTHING_COMPILED = (
    "The two sides differ only in how they compile, and the script compiles nothing. If that takes "
    "an argument, pass --args."
)
OTHER_LENGTH = "The two runs are equal as far as both go, but one has more steps than the other."
NO_BAND = "The runs differ, and the script could not be replayed to see how far rounding moves it."
UNSEEN_DIFFERENCE = (
    "The two runs give other results, but are bitwise equal when they are run in step. Either the "
    "script does not repeat itself, or the difference lies in a path of torch that observing turns "
    "off, such as a fused kernel."
)
MOVED_TO_CPU = "The script is written for a GPU, and was run on the CPU."


def place(origin: Origin) -> Optional[str]:
    module = None
    if origin.module:
        is_named = origin.module_type not in (None, origin.module)
        module = f"in the module `{origin.module}`" + f" ({origin.module_type})" * is_named
    operator = f"from `{origin.operator}`" if origin.operator else None
    line = f"at {origin.line}" if origin.line else None
    parts = " ".join(filter(None, [operator, module, line]))
    if not parts:
        return None
    return f"It comes {parts}" if operator else f"That is {parts}"


def difference(found: RunDifference) -> str:
    when = f"At step {found.step}, in {PHASES[found.phase]}"
    what = f"{when}, {found.subject} {HOW_IT_DIFFERS[found.kind]}"
    return sentences(what, place(found.origin), found.detail)


def extent(in_step: InStep) -> str:
    return f"{count(in_step.compared, 'tensor')} in {count(in_step.steps, 'step')}"


def agreement(in_step: InStep) -> str:
    if not in_step.rounded:
        return f"Run in step in eager, all {extent(in_step)} are bitwise equal."
    return (
        f"Run in step in eager, {in_step.rounded:,} of {extent(in_step)} differ, and rounding "
        "explains each."
    )


def compiled_calls(run: FreeRun, compared: int, verdict: Verdict) -> str:
    if verdict == "uncompiled":
        return f"With {run.name}, nothing was compiled after all."
    how = {"identical": "bitwise equal to", "unstable": "equal, where they are defined, to"}
    return (
        f"With {run.name}, the results of {count(compared, 'compiled call')} are "
        f"{how.get(verdict, 'within rounding of')} eager's."
    )


def given_the_same(in_step: InStep) -> str:
    """Says what is left once the second side has the first one's starting values."""
    is_random = all(one.kind == "random numbers" for one in in_step.differences)
    same = "the same random numbers" if is_random else "the same values there"
    if not in_step.is_complete:
        return f"With {same}, nothing else was found before the comparison ended."
    if any(one.kind == "undecided" for one in in_step.differences):
        return f"With {same}, not all that differs could be judged."
    return f"With {same}, the runs agree within rounding over {extent(in_step)}."


def identical(run: FreeRun) -> str:
    steps = count(len(run.step_ends), "step")
    if run.has_optimizer:
        return f"All results, losses and updated weights of its {steps} are bitwise equal."
    return f"All results of its {steps} are bitwise equal."


def failure(ending: Ending) -> str:
    if ending.failure is None:
        return words.exit_of(ending.status)
    line = f" on line {ending.lines[-1]}" if ending.lines else ""
    return f"ends{line} with {words.exception(ending.failure)}"


def fails(run: FreeRun) -> str:
    return f"With {run.name}, the script {failure(run.ending)}"


def out_of_time(run: FreeRun) -> str:
    return (
        f"With {run.name} the time ran out after {count(len(run.step_ends), 'step')}, so the rest "
        "was not compared. Raise --timeout, or shorten the run with --args."
    )


def does_not_repeat(run: FreeRun) -> str:
    return (
        f"The script does not repeat itself: two runs with {run.name} differ by more than "
        "rounding, although the generators of torch, numpy and Python were seeded. Look for a seed "
        "or a tensor that comes from the clock, the system or another thread."
    )


def outside_band(before: FreeRun, after: FreeRun) -> str:
    index = curves.first_difference(before.curve, after.curve) or 0
    gap = curves.distances(before.curve, after.curve)[index]
    what = "loss" if before.curve.is_loss else "size of a result"
    return (
        f"Yet in the runs as the script has them, the first {what} that differs is {number(gap)} "
        "off, which is far more than rounding moves it. The cause was not found."
    )


def as_one_line(lines: list[str]) -> str:
    return f"`{'; '.join(lines)}`"


def workaround(found: OperatorWorkaround) -> str:
    return (
        f"The compiled calls pass if `{found.operator}` alone is left to eager. These lines after "
        f"the script's imports were seen to do that: {as_one_line(found.lines)}."
    )


def effect(remedy: Remedy, evidence: RunsEvidence) -> str:
    if remedy.before.digests == remedy.after.digests:
        return "the runs were bitwise equal"
    old = curves.early_distance(evidence.before.curve, evidence.after.curve)
    new = curves.early_distance(remedy.before.curve, remedy.after.curve)
    what = "losses" if evidence.before.curve.is_loss else "results' sizes"
    return f"the first {what} were up to {number(new)} apart, in place of {number(old)}"


def verified(remedy: Remedy, evidence: RunsEvidence) -> str:
    return (
        f"To make the runs comparable, put {as_one_line(remedy.lines)} after the script's imports. "
        f"With that line, {effect(remedy, evidence)}."
    )


def last_losses(evidence: RunsEvidence) -> Optional[str]:
    before, after = evidence.before.curve, evidence.after.curve
    if not (before.is_loss and after.is_loss) or before.figures[-1] == after.figures[-1]:
        return None
    ends = before.figures[-1], after.figures[-1]
    if ends[0] is None or ends[1] is None:
        texts = [number(end, 4) if end is not None else "not finite" for end in ends]
    else:
        texts = list(words.told_apart(repr(ends[0]), repr(ends[1])))
    text = (
        f"The last loss is {texts[0]} with {evidence.before.name} and {texts[1]} with "
        f"{evidence.after.name}."
    )
    if len(evidence.band) < len(before.figures):
        return text
    return f"{text} Replays with other rounding errors moved it by {number(evidence.band[-1])}."


def tokens_of(run: FreeRun) -> list[str]:
    calls = [] if run.has_optimizer else [event for event in run.events if event.kind == "call"]
    return curves.generated_tokens([one.token for one in calls], [one.choice for one in calls])


def tokens(evidence: RunsEvidence, is_rounding: bool) -> Optional[str]:
    before, after = tokens_of(evidence.before), tokens_of(evidence.after)
    if not before or not after:
        return None
    if before == after:
        return f"The {count(len(before), 'token')} that it was seen to generate are the same."
    pairs = enumerate(zip(before, after))
    first = next((index for index, (one, other) in pairs if one != other), None)
    position = 1 + (min(len(before), len(after)) if first is None else first)
    text = (
        f"The generated tokens first differ at token {position} of {len(before)}, counted from 1."
    )
    if is_rounding:
        return f"{text} The scores agree within rounding there, so either choice is right."
    return f"{text} Rounding has not been shown to explain that choice."
