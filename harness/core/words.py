"""Why a cell got its verdict, in words and figures. Nothing here decides anything."""

import re
import signal
from collections.abc import Iterator, Sequence
from typing import Optional, Union

from . import policy
from .evidence import (
    Bounds,
    Comparison,
    Differences,
    EagerRun,
    Element,
    Evidence,
    Failure,
    GeneratorTest,
    Mismatch,
    Output,
    Proof,
    Rewrite,
    Stage,
)
from .private_text import conceal
from .verdict import Severity

SMALLEST_NORMAL = 2.0**-126  # Of float32 and bfloat16.
STAGES: dict[Optional[Stage], str] = {
    Stage.LOAD: "while loading the bundle",
    Stage.EAGER: "in eager",
    Stage.COMPILED: "in the compiled run",
    Stage.AFTER_EAGER_RAISED: "in the compiled run, after the program had raised in eager",
    Stage.JUDGE: "while judging",
}
SIDES = re.compile(r"""(\d )?(?<![\w.'"])(compiled|eager)(?![\w\["]|\.\w)""")  # Not as part of a result's path.
AGGREGATES = {
    "rms": "has an RMS error of",
    "scale": "is off in scale by",
    "offset": "is shifted by",
    "spread": "is off in its spread by",
}


def number(value: Union[float, str, None], digits: int = 2) -> str:
    if value is None:
        return "inf"
    if isinstance(value, str) and value.lstrip("-").isdigit():
        return value
    text = f"{float(value):.{digits}g}"
    if "e+" in text and abs(float(text)) < 1e5:
        return f"{float(text):.0f}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def share(fraction: float) -> str:
    return f"{number(fraction * 100)}%" if fraction >= 1e-3 else number(fraction)


def told_apart(left: str, right: str) -> tuple[str, str]:
    """Two values with just enough digits to show their difference."""
    digits = next((digits for digits in range(3, 17) if number(left, digits) != number(right, digits)), 16)
    return number(left, digits + 1), number(right, digits + 1)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def during(stage: Optional[Stage]) -> str:
    return STAGES.get(stage, "while starting")


def exit_of(status: Optional[int]) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def ending(status: Optional[int]) -> str:
    return exit_of(status) + (" before it had finished" if status is None or status >= 0 else "")


def exception(failure: Failure) -> str:
    """Its first line, and the C++ compiler's own complaint if there is one."""
    message = conceal(failure.message, failure.private or ())
    first, *rest = [line.strip() for line in message.splitlines() if line.strip()] or [f"in {failure.function}"]
    complaints = [line.partition("error: ")[2] for line in rest if "error: " in line]
    return f"{failure.type}: {': '.join([first, *filter(None, complaints[:1])])[:300]}"


def when(output: Output, run: Optional[EagerRun]) -> str:
    """Steps count from 0, as a training loop's do."""
    if run and run.is_training:
        return f"at step {output.call}"
    return f"in call {output.call + 1}" if run and run.calls > 1 else ""


def name(output: Output, run: EagerRun) -> str:
    return f"{output.path} {when(output, run)}".rstrip()


def closeness(found: Differences) -> str:
    eager = found.eager_error
    compiled = found.compiled_error
    if eager is None or compiled is None:
        return ""
    figures = f"RMS error {number(compiled)} compiled, {number(eager)} eager"
    if compiled * policy.EQUAL_ERROR_FACTOR < eager:
        return f"; compiled is nearer to float64 ({figures})"
    if eager * policy.EQUAL_ERROR_FACTOR < compiled:
        return f"; eager is nearer to float64 ({figures})"
    return f"; both are about as far from float64 ({figures})"


def mismatch(found: Mismatch, subject: str) -> str:
    if found.other:
        other = found.other.replace("previous_out", "the previous call's out")
        if found.compiled == "shared":
            return f"compiled, {subject} shares memory with {other}; in eager it does not"
        return f"in eager, {subject} shares memory with {other}; compiled, it does not"
    if found.kind == "exception":
        return f"{subject} {f'raises {found.compiled}' if found.compiled else 'returns'}, eager raises {found.eager}"
    if found.kind == "mode":
        return f"afterwards, {subject} is {found.compiled}, eager gives {found.eager}"
    if found.kind == "graph":
        return f"{subject} has no graph despite create_graph=True, so the higher-order terms that eager has are lost"
    if found.kind == "distribution":
        return f"with the compiler's own random numbers, {subject} has {found.compiled}; in eager, {found.eager}"
    if found.kind == "mask":
        text = "with the compiler's own random numbers, forward and backward do not use the same ones"
        return (
            f"{text}: the results change by {found.compiled} of what the gradients say, and in eager by {found.eager}"
        )
    verb = f"has {found.kind}" if found.kind in ("shape", "dtype") else "is"
    return f"{subject} {verb} {found.compiled}, eager gives {found.eager}"


def fault(output: Output, run: EagerRun, sides_matter: bool) -> str:
    subject = name(output, run)
    bounds = output.bounds
    found = output.differences
    if output.mismatch:
        return mismatch(output.mismatch, subject)
    assert bounds and found
    if (whole := bounds.aggregate) and not bounds.unexplained:
        text = f"{subject} as a whole {AGGREGATES[whole.test]} {number(whole.value)}"
        return f"{text}, rounding explains at most {number(whole.bound)}{closeness(found)}"
    worst = bounds.worst
    assert worst
    compiled, eager = told_apart(worst.compiled, worst.eager)
    element = f"element {worst.index} of {subject}" if worst.index else subject
    allowed = f"rounding explains at most {number(worst.bound)}" if worst.bound != 0 else "rounding cannot move it"
    text = f"{element} is {compiled}, eager gives {eager}, {allowed}"
    if found.elements > 1:
        about = "about " if bounds.estimated else ""
        text += f" ({about}{bounds.unexplained:,} of {found.elements:,} elements are beyond rounding)"
    return "; ".join([text, *remarks_on_element(worst, bounds, found, run, sides_matter)])


def remarks_on_element(
    worst: Element, bounds: Bounds, found: Differences, run: EagerRun, sides_matter: bool
) -> Iterator[str]:
    if found.nan[0] != found.nan[1]:
        yield f"NaNs: {found.nan[1]:,} compiled, {found.nan[0]:,} eager"
    compiled = float(worst.compiled)
    eager = float(worst.eager)
    smaller, larger = sorted([abs(compiled), abs(eager)])
    if smaller == 0 and 0 < larger < SMALLEST_NORMAL and "cuda" in run.devices:
        yield "one side flushes subnormal numbers to zero, as many GPU kernels do"
    if sides_matter and worst.reference is not None:
        exact = float(worst.reference)
        if abs(compiled - exact) * policy.EQUAL_ERROR_FACTOR < abs(eager - exact):
            yield "float64 sides with compiled there"
    if bounds.undefined:
        yield f"this is beyond what is left open ({bounds.undefined})"


def faults(evidence: Evidence, run: EagerRun, total: int, grade: Severity) -> str:
    first, *rest = evidence.faults
    text = fault(first, run, sides_matter=grade != "negligible")
    if grade == "negligible":
        text = f"negligible beside the rest of the result, but not rounding: {text}"
    if evidence.wide and evidence.wide.outcome == "differs":
        text = f"rounding could hide the difference as the program stands, but it stays in float64, where {text}"
    parameters = [other.path for other in rest if other.call == first.call and other.role in ("gradient", "state")]
    if run.is_training and first.role == "output" and parameters:
        text += f"; the first parameter to go wrong is {parameters[0]}"
    return text + (f"; {count(total - 1, 'more result')} also wrong" if total > 1 else "")


def all_equal(comparison: Comparison) -> str:
    if comparison.observed == 1:
        return "the one observed result is bitwise equal"
    return f"all {comparison.observed:,} observed results are bitwise equal"


def left_open(output: Output, comparison: Comparison, run: EagerRun) -> str:
    bounds = output.bounds
    found = output.differences
    if not bounds or not bounds.open or not found:
        return f"{name(output, run)} is left open, since eager differs from itself there too"
    text = f"{bounds.open:,} of {found.elements:,} elements of {name(output, run)} differ where the program leaves the "
    text += f"result open ({bounds.undefined or 'eager differs from itself there'})"
    return text + (
        "; the other differences are rounding" if comparison.open_outputs < comparison.differing_outputs else ""
    )


def why_unresolved(output: Output, run: EagerRun) -> str:
    subject = name(output, run)
    bounds = output.bounds
    if not bounds or bounds.resolution is None:
        return f"{subject} differs, and {output.note}"
    if not bounds.replayed:
        return f"{subject} differs, and without replays nothing measures how much rounding explains"
    if bounds.vanishes:
        return f"{subject} is zero but for rounding errors, which the program amplifies"
    return f"rounding grows so much in {subject} that an error of {share(bounds.resolution)} of it would pass too"


def unresolved(output: Output, evidence: Evidence, run: EagerRun) -> str:
    """Why, what the run in float64 showed, and what would decide it."""
    wide = evidence.wide
    shown = {
        "agrees": "In float64 the two sides agree, which clears the logic but not this dtype's own kernels",
        "failed": f"It could not be run in float64 ({wide and wide.detail})",
        "": "Nothing was run again in float64",
    }.get(wide.outcome if wide else "", "float64 does not settle it either")
    unreplayed = output.bounds and not output.bounds.replayed
    remedy = (
        "cut out the part that cannot be replayed"
        if unreplayed
        else "judge fewer steps, or return values from earlier on"
    )
    return f"{why_unresolved(output, run)}. {shown}. To decide it, {remedy}"


def flipped(output: Output, run: EagerRun) -> str:
    assert output.differences
    return (
        f"{name(output, run)} differs by more than the replays do{closeness(output.differences)}. The backward pass "
        f"may have worked {output.step} out again from a rounded value. To decide it, set emulate_precision_casts"
    )


def less_accurate(rewrite: Rewrite) -> str:
    yardstick = "one rounding of the result" if rewrite.exact else "eager"
    text = f"against float64, compiled errs {number(rewrite.factor)} times as much as {yardstick} in {rewrite.path}"
    if rewrite.own_rounding:
        return f"{text}. Its own rounding explains that, so it is a less accurate algorithm for the same thing"
    return f"{text}. No rounding in its torch operators explains that, though a less accurate kernel may"


def of_rewrite(reason: str) -> str:
    names = {"compiled": "the candidate", "eager": "the reference"}
    return SIDES.sub(lambda side: (f"{side[1]}in " if side[1] else "") + names[side[2]], reason)


def cleared(output: Output, run: EagerRun) -> str:
    text = f"; {why_unresolved(output, run)}, but in float64 the two sides agree"
    return f"{text}, which clears the logic and says nothing of this dtype's own kernels"


def flaw_of_check(evidence: Evidence) -> str:
    """What makes any pass worthless, if something does."""
    for check in evidence.failed_checks or ():
        return f"this build fails the {check.name} check of `repromatrix doctor` ({check.detail})"
    if evidence.eager and evidence.eager.ran_kernels:
        return "model.py calls inductor itself, so the eager side is compiled too; take that call out"
    return ""


def other_draws(output: Output, run: EagerRun, test: GeneratorTest) -> str:
    text = f"{name(output, run)} is random, and compiled draws other numbers than eager"
    text += " even with fallback_random" if run.fallback_random else ""
    shown = f"They are distributed alike over {test.runs} runs" if test.runs else "Their distribution is untested"
    text += ". It draws more or fewer, or in another order"
    return f"{text}. {shown}. To decide it, pass the random values in as inputs"


def generator(evidence: Evidence) -> str:
    if (test := evidence.generator) is None or evidence.faults:
        return ""
    if test.problem:
        return f"; compared with eager's random numbers, and the compiler's own could not be tested ({test.problem})"
    masks = ", and backward uses those of forward" if test.same_mask else ""
    return (
        f"; compared with eager's random numbers. The compiler's own are distributed alike over {test.runs} runs{masks}"
    )


def largest_difference(outputs: Sequence[Output]) -> Output:
    """A flipped code alarms people more than a last digit does; otherwise the largest relative difference."""

    def weight(output: Output) -> tuple[bool, bool, float]:
        found = output.differences
        return not output.only_open, bool(output.step), (found.max_abs or 0) / (found.magnitude or 1) if found else 0

    return max((output for output in outputs if output.differs), key=weight)


def rounding(comparison: Comparison, run: EagerRun) -> str:
    output = largest_difference(comparison.outputs)
    subject = name(output, run)
    bounds = output.bounds
    found = output.differences
    if not bounds or not found:
        return f"{subject}: {output.note}" if output.note else left_open(output, comparison, run)
    if not found.differing:
        return f"{subject} differs only in the sign of zero"
    if comparison.overflows and (found.nan[0] > found.nan[1] or found.inf[0] > found.inf[1]):
        return f"eager overflows on the way to {subject}; compiled keeps a wider type and agrees with float64"
    if not found.alike_finite:
        return (
            f"{subject} has {found.nan[1] + found.inf[1]:,} NaN or Inf compiled and "
            f"{found.nan[0] + found.inf[0]:,} in eager, each where rounding alone decides whether it is finite"
        )
    several = f"{found.differing:,} of {found.elements:,} elements of {subject} differ"
    text = f"{several if found.elements > 1 else subject + ' differs'} by at most {number(found.max_abs)}"
    text += f", all where rounding flips the {output.step} before it" if output.step else ""
    hidden = f"an error of up to {number(bounds.bound)} in one element"
    hidden += f", or {number(bounds.rms_bound)} RMS," if bounds.rms_bound else ""
    return f"{text}{closeness(found)}; {hidden} could hide in this"


def caveats(comparison: Comparison, proof: Proof) -> str:
    """What was not seen, not compiled, or judged by a weaker check."""
    problems = comparison.problems
    notes = []
    if comparison.differing_outputs and problems.replays:
        check = (
            "a fixed multiple of the dtype's roundoff" if problems.reference else "eager's own error against float64"
        )
        notes.append(f"weaker check: no replay could be run ({problems.replays}), so the bound is {check}")
    elif comparison.differing_outputs and problems.reference:
        notes.append(f"weaker check: no float64 run ({problems.reference}), so only replays set the bound")
    if comparison.unobserved:
        notes.append(f"not observed: {', '.join(comparison.unobserved[:3])}")
    return "".join(f"; {note}" for note in (*notes, proof.caveat) if note)


def failing_trial(evidence: Evidence) -> str:
    if not (trials := evidence.trials):
        return ""
    if evidence.failing_trial:
        failing = trials.diverging + trials.crashing
        stored = "could not be decided" if trials.stored_inconclusive else "passes"
        return f"the stored input {stored}, but {failing} of {trials.run} fresh ones fail; on the first, "
    if evidence.inconclusive_trial:
        undecided = f"{trials.inconclusive} of {trials.run} fresh ones could not be decided"
        return f"the stored input passes, but {undecided}; on the first, "
    return ""
