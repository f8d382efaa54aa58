"""Why a cell got its verdict, in whole sentences. Nothing here decides anything."""

from collections.abc import Iterator
from typing import Optional

from . import policy
from .evidence import (
    Bounds,
    Compared,
    Comparison,
    Differences,
    EagerRun,
    Element,
    Evidence,
    GeneratorTest,
    Mismatch,
    ModulesApart,
    Output,
    Rewrite,
)
from .side_names import SideNames, names_for
from .verdict import Severity
from .words import count, largest_difference, listing, number, sentences, share, told_apart, when

SMALLEST_NORMAL = 2.0**-126  # Of float32 and bfloat16.
NOUNS = {"output": "result", "gradient": "gradient", "input": "value of", "state": "value of"}
AGGREGATES = {
    "rms": "has an RMS error of",
    "scale": "is off in scale by",
    "offset": "is shifted by",
    "spread": "has a standard deviation that is off by",
}


def noun(output: Output) -> str:
    """It follows "the" or "the compiled"."""
    return "result" if output.path == "out" else f"{NOUNS[output.role]} {output.path}"


def name(output: Output, run: EagerRun) -> str:
    return f"{noun(output)} {when(output, run)}".rstrip()


def closeness(found: Differences, sides: SideNames) -> Optional[str]:
    eager = found.eager_error
    compiled = found.compiled_error
    if eager is None or compiled is None:
        return None
    errors = f"{number(compiled)} {sides.in_candidate} and {number(eager)} in {sides.reference}"
    return f"Against float64, the RMS error is {errors}."


def aliasing(found: Mismatch, subject: str) -> str:
    other = (found.other or "").replace("previous_out", "the previous call's out")
    if found.compiled == "shared":
        return f"The compiled {subject} shares memory with {other}. In eager it does not."
    return f"In eager, the {subject} shares memory with {other}. When compiled, it does not."


def mismatch(output: Output, found: Mismatch, run: EagerRun, sides: SideNames) -> str:
    subject = name(output, run)
    moment = f" {when(output, run)}".rstrip()
    if found.other:
        return aliasing(found, subject)
    outcome = f"raises {found.compiled}" if found.compiled else "returns a result"
    own = f"The {sides.candidates} {subject}"
    own_numbers = "With the compiler's own random numbers"
    texts = {
        "exception": f"Eager raises {found.eager}{moment}, but the compiled program {outcome}.",
        "mode": f"{sides.candidate} leaves {output.path} as {found.compiled}{moment}, "
        f"and {sides.reference} as {found.eager}.",
        "graph": f"{own} has no graph despite create_graph=True, so higher-order terms are lost.",
        "distribution": (
            f"{own_numbers}, the {subject} has {found.compiled}. In eager it has {found.eager}."
        ),
        "mask": (
            f"{own_numbers}, the forward and backward passes do not use the same ones. "
            "The results change by "
            f"{found.compiled} of what the gradients predict, and in eager by {found.eager}."
        ),
        "memory": f"{sides.candidate} {found.compiled}.",
        "shape": (
            f"{own} has shape {found.compiled} and {sides.reference}'s has shape {found.eager}."
        ),
        "dtype": (
            f"{own} has dtype {found.compiled} and {sides.reference}'s has dtype {found.eager}."
        ),
    }
    return sentences(
        texts.get(
            found.kind, f"{own} is {found.compiled} and {sides.reference}'s is {found.eager}."
        )
    )


def allowance(output: Output, worst: Element) -> str:
    if worst.bound != 0:
        return f"Rounding explains a difference of at most {number(worst.bound)} there."
    if "int" in output.type:
        return "These are exact integers, so rounding cannot explain the difference."
    return "Rounding does not affect this value, so it cannot explain the difference."


def fault(output: Output, run: EagerRun, sides: SideNames, names_nearer: bool) -> str:
    subject = name(output, run)
    bounds = output.bounds
    found = output.differences
    if output.mismatch:
        return mismatch(output, output.mismatch, run, sides)
    assert bounds and found
    if (whole := bounds.aggregate) and not bounds.unexplained:
        return sentences(
            f"As a whole, the {sides.candidates} {subject} {AGGREGATES[whole.test]} "
            f"{number(whole.value)}.",
            f"Rounding explains at most {number(whole.bound)}.",
            closeness(found, sides),
        )
    worst = bounds.worst
    assert worst
    compiled, eager = told_apart(worst.compiled, worst.eager)
    place = f"At index {worst.index}, the" if worst.index else "The"
    values = (
        f"{place} {sides.candidates} {subject} is {compiled} and {sides.reference}'s is {eager}."
    )
    remarks = remarks_on_element(worst, bounds, found, run, sides, names_nearer)
    return sentences(values, allowance(output, worst), *remarks)


def remarks_on_element(
    worst: Element,
    bounds: Bounds,
    found: Differences,
    run: EagerRun,
    sides: SideNames,
    names_nearer: bool,
) -> Iterator[str]:
    if found.elements > 1:
        about = "about " if bounds.estimated else ""
        yield (
            f"The difference is beyond rounding in {about}{bounds.unexplained:,} of "
            f"{found.elements:,} elements."
        )
    if found.nan[0] != found.nan[1] and found.elements > 1:
        yield (
            f"It has {count(found.nan[1], 'NaN')} {sides.in_candidate} and {found.nan[0]:,} "
            f"in {sides.reference}."
        )
    compiled = float(worst.compiled)
    eager = float(worst.eager)
    smaller, larger = sorted([abs(compiled), abs(eager)])
    if smaller == 0 and 0 < larger < SMALLEST_NORMAL and "cuda" in run.devices:
        yield "One side flushes subnormal numbers to zero, as many GPU kernels do."
    if names_nearer and worst.reference is not None:
        exact = float(worst.reference)
        if abs(compiled - exact) * policy.EQUAL_ERROR_FACTOR < abs(eager - exact):
            nearer = f"nearer to the {sides.candidates} value than to {sides.reference}'s"
            yield f"In float64 it is {number(exact, 4)}, which is {nearer}."
    if bounds.undefined:
        yield (
            f"Part of the result is undefined ({bounds.undefined}), but that does not explain this."
        )


def faults(evidence: Evidence, run: EagerRun, total: int, grade: Severity) -> str:
    first, *rest = evidence.faults
    texts = [fault(first, run, names_for(evidence), names_nearer=grade != "negligible")]
    if grade == "negligible":
        texts.append("It is negligible beside the rest of the result, but it is not rounding.")
    if evidence.is_of_float64:
        texts.append(
            "These values are from a run in float64, "
            "since rounding could hide the difference otherwise."
        )
    parameters = [
        other.path
        for other in rest
        if other.call == first.call and other.role in ("gradient", "state")
    ]
    if run.is_training and first.role == "output" and parameters:
        texts.append(f"The first parameter to go wrong is {parameters[0]}.")
    if total > 1:
        texts.append(
            "One more result is wrong."
            if total == 2
            else f"Another {total - 1:,} results are wrong."
        )
    return sentences(*texts)


def all_equal(comparison: Comparison, sides: SideNames) -> str:
    if comparison.observed == 1:
        return f"The result is bitwise equal to {sides.reference}'s."
    return f"All {comparison.observed:,} results are bitwise equal to {sides.reference}'s."


def undefined(output: Output, comparison: Comparison, run: EagerRun, sides: SideNames) -> str:
    bounds = output.bounds
    found = output.differences
    never_repeats = f"also differs between two runs in {sides.reference}"
    if not bounds or not bounds.open or not found:
        return f"The {name(output, run)} differs, but it {never_repeats}."
    cause = f"is undefined ({bounds.undefined})" if bounds.undefined else never_repeats
    has_rounding_too = comparison.open_outputs < comparison.differing_outputs
    return sentences(
        f"The {name(output, run)} differs in {bounds.open:,} of {found.elements:,} elements, "
        f"where it {cause}.",
        "The other differences are rounding." if has_rounding_too else None,
    )


def why_unresolved(output: Output, run: EagerRun) -> str:
    subject = name(output, run)
    bounds = output.bounds
    if not bounds or bounds.resolution is None:
        return f"The {subject} differs, and {output.note}."
    if not bounds.replayed:
        return f"The {subject} differs, and the effect of rounding on it could not be measured."
    if bounds.vanishes:
        return f"The {subject} would be zero without rounding errors, which the program amplifies."
    return (
        f"Rounding errors grow so much in the {subject} that a bug of "
        f"{share(bounds.resolution)} could hide in them."
    )


def unresolved(output: Output, evidence: Evidence, compared: Compared) -> str:
    """Why, what the run in float64 showed, and what would decide it."""
    wide = compared.wide
    run = compared.eager
    shown = {
        "agrees": (
            "In float64 the two sides agree, so the logic is right, "
            "but this dtype's kernels may not be."
        ),
        "failed": f"It could not be run in float64 ({wide and wide.detail}).",
        "": "It was not run again in float64.",
    }.get(wide.outcome if wide else "", "A run in float64 does not decide it either.")
    if output.bounds and not output.bounds.replayed:
        remedy = "To decide it, take out the part whose rounding cannot be measured."
    else:
        remedy = "To decide it, run fewer steps, or return values from earlier in the program."
    problem = compared.modules.problem if compared.modules else None
    apart = f"Compiling its modules apart does not decide it: {problem}" if problem else None
    return sentences(why_unresolved(output, run), shown, apart, remedy)


def modules_agree(output: Output, compared: Compared, modules: ModulesApart) -> str:
    return sentences(
        why_unresolved(output, compared.eager),
        "In float64 the two sides agree, so the logic is right.",
        f"In this dtype, each of its {count(modules.kinds, 'kind')} of module is within rounding.",
    )


def failing_module(compared: Compared) -> Optional[str]:
    if compared.modules is None or compared.modules.failing is None:
        return None
    return (
        "Rounding is too large to check the whole program, so its modules were compiled apart. "
        f"What follows is for a `{compared.modules.failing}` by itself."
    )


def flipped(output: Output, run: EagerRun, sides: SideNames) -> str:
    assert output.differences
    return sentences(
        f"The {name(output, run)} differs by more than the measured rounding.",
        closeness(output.differences, sides),
        f"The backward pass may have computed {output.step} again from a rounded value.",
        "To decide it, set emulate_precision_casts.",
    )


def less_accurate(rewrite: Rewrite) -> str:
    yardstick = "one rounding of the result" if rewrite.exact else "the reference's"
    factor = number(rewrite.factor)
    text = (
        f"Against float64, the candidate's error in {rewrite.path} is {factor} times {yardstick}."
    )
    if rewrite.own_rounding:
        return (
            f"{text} Its own rounding explains that, "
            "so it is a less accurate algorithm for the same thing."
        )
    return f"{text} That may be a mistake, or a less accurate algorithm for the same thing."


def cleared(output: Output, run: EagerRun) -> str:
    return sentences(
        why_unresolved(output, run),
        "In float64 the two sides agree, so the logic is right. "
        "That says nothing about this dtype's kernels.",
    )


def flaw_of_check(evidence: Evidence) -> str:
    """What makes any pass worthless, if something does."""
    for check in evidence.conditions.failed_checks or ():
        return f"This build fails the {check.name} check of `repromatrix doctor` ({check.detail})."
    if evidence.eager and evidence.eager.ran_kernels:
        return (
            "model.py calls inductor itself, so the eager side is compiled too. Take that call out."
        )
    return ""


def other_draws(output: Output, run: EagerRun, test: GeneratorTest, sides: SideNames) -> str:
    despite = " even with fallback_random" if run.fallback_random else ""
    draws = f"{sides.candidate} draws other numbers than {sides.reference}{despite}"
    return sentences(
        f"The {name(output, run)} is random, and {draws}.",
        "It draws more or fewer of them, or in another order.",
        f"They are distributed alike over {test.runs} runs."
        if test.runs
        else "Their distribution was not tested.",
        "To decide it, pass the random values in as inputs.",
    )


def generator(evidence: Evidence) -> Optional[str]:
    if (test := evidence.generator) is None or test.problem or evidence.faults:
        return None
    masks = ", and the backward pass uses those of the forward pass" if test.same_mask else ""
    return (
        "The compiler's own random numbers are distributed like eager's over "
        f"{test.runs} runs{masks}."
    )


def rounding(comparison: Comparison, run: EagerRun, sides: SideNames) -> str:
    output = largest_difference(comparison.outputs)
    subject = name(output, run)
    bounds = output.bounds
    found = output.differences
    if not bounds or not found:
        if output.note:
            return f"The {subject} differs, but {output.note}."
        return undefined(output, comparison, run, sides)
    if not found.differing:
        return f"The {subject} differs only in the sign of zero."
    if comparison.overflows and (found.nan[0] > found.nan[1] or found.inf[0] > found.inf[1]):
        return sentences(
            f"{sides.reference} overflows on the way to the {subject}.",
            f"{sides.candidate} keeps a wider type, and agrees with float64.",
        )
    if not found.alike_finite:
        return (
            f"The {subject} has {found.nan[1] + found.inf[1]:,} NaN or Inf "
            f"{sides.in_candidate} and "
            f"{found.nan[0] + found.inf[0]:,} in {sides.reference}. "
            "In each place, rounding alone decides whether it is finite."
        )
    extent = (
        f", in {found.differing:,} of {found.elements:,} elements" if found.elements > 1 else ""
    )
    whole = f", or an RMS error of {number(bounds.rms_bound)}," if bounds.rms_bound else ""
    return sentences(
        f"The {subject} differs by at most {number(found.max_abs)}{extent}, "
        "which rounding explains.",
        f"It comes after {output.step}, which can magnify a small rounding difference."
        if output.step
        else None,
        closeness(found, sides),
        f"An error of up to {number(bounds.bound)} in one element{whole} would "
        "have gone unnoticed.",
    )


def other_strides(evidence: Evidence) -> Optional[str]:
    results = evidence.comparison.other_strides if evidence.comparison else None
    if not results or evidence.faults:
        return None
    return (
        f"The strides differ in {listing(results)}. Torch allows that, "
        "but a later view() may fail on one side."
    )
