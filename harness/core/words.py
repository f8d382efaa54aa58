"""Why a cell got its verdict, in words and figures. Nothing here decides anything."""

import signal
from collections.abc import Sequence
from typing import Optional, Union

from .evidence import Comparison, Differences, Evidence, Failure, Mismatch, Output, Proof, Stage

ALIKE = 1.3  # Errors against float64 within this factor count as equal.
STAGES: dict[Optional[Stage], str] = {
    Stage.LOAD: "while loading the bundle",
    Stage.EAGER: "in eager",
    Stage.COMPILED: "in the compiled run",
    Stage.JUDGE: "while judging",
}
AGGREGATES = {"rms": "has an RMS error of", "scale": "is off in scale by", "offset": "is shifted by"}


def number(value: Union[float, str, None], digits: int = 2) -> str:
    if value is None:
        return "inf"
    if isinstance(value, str) and value.lstrip("-").isdigit():
        return value
    text = f"{float(value):.{digits}g}"
    if "e+" in text and abs(float(text)) < 1e5:
        return f"{float(text):.0f}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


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
    first, *rest = [line.strip() for line in failure.message.splitlines() if line.strip()] or [f"in {failure.function}"]
    complaints = [line.partition("error: ")[2] for line in rest if "error: " in line]
    return f"{failure.type}: {': '.join([first, *filter(None, complaints[:1])])[:300]}"


def name(output: Output, calls: int) -> str:
    return f"{output.path} in call {output.call + 1}" if calls > 1 else output.path


def closeness(found: Differences) -> str:
    eager, compiled = found.eager_error, found.compiled_error
    if eager is None or compiled is None:
        return ""
    figures = f"RMS error {number(compiled)} compiled, {number(eager)} eager"
    if compiled * ALIKE < eager:
        return f"; compiled is nearer to float64 ({figures})"
    if eager * ALIKE < compiled:
        return f"; eager is nearer to float64 ({figures})"
    return f"; both are about as far from float64 ({figures})"


def mismatch(found: Mismatch, subject: str) -> str:
    if found.other:
        other = found.other.replace("previous_out", "the previous call's out")
        if found.compiled == "shared":
            return f"compiled, {subject} shares memory with {other}; in eager it does not"
        return f"in eager, {subject} shares memory with {other}; compiled, it does not"
    verb = f"has {found.kind}" if found.kind in ("shape", "dtype") else "is"
    return f"{subject} {verb} {found.compiled}, eager gives {found.eager}"


def fault(output: Output, calls: int) -> str:
    subject, bounds, found = name(output, calls), output.bounds, output.differences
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
        text += f" ({bounds.unexplained:,} of {found.elements:,} elements are beyond rounding)"
    if found.nan[0] != found.nan[1]:
        text += f"; NaNs: {found.nan[1]:,} compiled, {found.nan[0]:,} eager"
    if (found.compiled_error or 0) * ALIKE < (found.eager_error or 0):
        text += "; float64 sides with compiled"
    return text


def faults(first: Output, total: int, calls: int) -> str:
    return fault(first, calls) + (f"; {count(total - 1, 'more result')} also wrong" if total > 1 else "")


def all_equal(comparison: Comparison) -> str:
    if comparison.observed == 1:
        return "the one observed result is bitwise equal"
    return f"all {comparison.observed:,} observed results are bitwise equal"


def left_open(output: Output, calls: int) -> str:
    if output.bounds and output.bounds.open and output.differences:
        return (
            f"{output.bounds.open:,} of {output.differences.elements:,} elements of {name(output, calls)} differ, all "
            "where the program leaves the result open (uninitialised memory, ties or repeated indices)"
        )
    return f"{name(output, calls)} differs no more than eager differs from itself"


def largest_difference(outputs: Sequence[Output]) -> Output:
    """A flipped code alarms people more than a last digit does; otherwise the largest relative difference."""

    def weight(output: Output) -> tuple[bool, float]:
        found = output.differences
        return bool(output.step), (found.max_abs or 0) / (found.magnitude or 1) if found else 0

    return max((output for output in outputs if output.differs), key=weight)


def rounding(comparison: Comparison, calls: int) -> str:
    output = largest_difference(comparison.outputs)
    subject, bounds, found = name(output, calls), output.bounds, output.differences
    if not bounds or not found:
        return f"{subject}: {output.note}" if output.note else left_open(output, calls)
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
    problems, notes = comparison.problems, []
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
    if not evidence.failing_trial or not (trials := evidence.trials):
        return ""
    failing = trials.diverging + trials.crashing
    return f"the stored input passes, but {failing} of {trials.run} fresh ones fail; on the first, "
