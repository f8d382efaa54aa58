"""Verdicts on two sides that both ran to their end."""

import math
from typing import Optional

from .. import policy, reasons
from ..evidence import Compared, Comparison, EagerRun, Evidence, Output, Proof, Rewrite
from ..side_names import SideNames, names_for
from ..verdict import Severity
from ..words import sentences
from .doubt import Doubt, doubt
from .judgement import Judgement

ROUNDING_STEPS = ("round", "floor", "ceil", "trunc")


def judge_comparison(compared: Compared, proof: Proof, evidence: Evidence) -> Judgement:
    if compared.faults and (excused := excuse_faults(compared, evidence)):
        judgement = excused
    elif compared.faults and proof.engaged:
        # Dynamo can change a result even where it emits no graph.
        judgement = judge_faults(compared, evidence)
    elif lack := lack_of_proof(proof):
        return Judgement("uncompiled", lack)
    else:
        judgement = judge_agreement(compared, evidence)
    return judgement.followed_by(reasons.other_strides(evidence), reasons.generator(evidence))


def lack_of_proof(proof: Proof) -> Optional[str]:
    if not proof.engaged:
        return proof.lacking or "the candidate never ran, so nothing was compared"
    return proof.lacking


def excuse_faults(compared: Compared, evidence: Evidence) -> Optional[Judgement]:
    """Where something other than a bug may have moved the results beyond eager's rounding."""
    comparison = compared.comparison
    eager = compared.eager
    faults = compared.faults
    sides = names_for(evidence)
    if evidence.generator and evidence.generator.other_draws:
        return Judgement(
            "inconclusive", reasons.other_draws(faults[0], eager, evidence.generator, sides)
        )
    is_narrow = any("float16" in dtype for dtype in eager.dtypes)
    lists_all_faults = len(faults) == comparison.faulty_outputs
    if is_narrow and lists_all_faults and all(map(may_have_flipped, faults)):
        return Judgement("inconclusive", reasons.flipped(faults[0], eager, sides))
    is_unmeasured = all(fault.bounds and not fault.bounds.replayed for fault in faults)
    if is_unmeasured and lists_all_faults and severity(comparison) == "negligible":
        return Judgement("inconclusive", reasons.unresolved(faults[0], evidence, compared))
    rewrite = evidence.rewrite
    return excuse_rewrite(rewrite) if rewrite else None


def excuse_rewrite(rewrite: Rewrite) -> Optional[Judgement]:
    if rewrite.own_rounding and (
        rewrite.factor <= policy.LESS_ACCURATE_FACTOR or rewrite.has_implied_gradients
    ):
        return Judgement("rounding", reasons.less_accurate(rewrite))
    if rewrite.may_be_own_rounding and rewrite.has_implied_gradients:
        return Judgement(
            "inconclusive", f"The candidate's own rounding is too large to check {rewrite.path}."
        )
    return None


def may_have_flipped(fault: Output) -> bool:
    """Backward may work a `round` out again from a value that was saved in 16 bits.

    Replays run it only once.
    """
    differences = fault.differences
    if fault.role != "gradient" or fault.step not in ROUNDING_STEPS or differences is None:
        return False
    limit = policy.FLIPPED_STEP_FACTOR * (differences.eager_error or 0)
    return differences.alike_finite and (differences.compiled_error or math.inf) <= limit


def severity(comparison: Comparison) -> Severity:
    size = 1.0 if comparison.largest_fault is None else comparison.largest_fault
    if size < policy.NEGLIGIBLE_FAULT:
        return "negligible"
    return "small" if size < policy.SMALL_FAULT else "large"


def judge_faults(compared: Compared, evidence: Evidence) -> Judgement:
    grade = severity(compared.comparison)
    reason = reasons.faults(evidence, compared.eager, compared.comparison.faulty_outputs, grade)
    rewrite = evidence.rewrite
    if rewrite and rewrite.path and (rewrite.own_rounding or grade != "large"):
        reason = sentences(reason, reasons.less_accurate(rewrite))
    reason = sentences(reasons.failing_module(compared), *compared.symptoms or (), reason)
    return Judgement("diverges", reason, severity=grade)


def judge_agreement(compared: Compared, evidence: Evidence) -> Judgement:
    """No result is a fault."""
    comparison = compared.comparison
    eager = compared.eager
    sides = names_for(evidence)
    if not comparison.observed:
        return Judgement(
            "broken", "The program returns nothing and changes nothing that can be compared."
        )
    if not comparison.differing_outputs:
        return Judgement(
            "unstable" if comparison.unobserved else "identical",
            reasons.all_equal(comparison, sides),
        )
    weakest = max(comparison.outputs, key=doubt)
    needs_float64 = doubt(weakest) is Doubt.UNLESS_WIDE_AGREES
    float64_agrees = compared.wide is not None and compared.wide.outcome == "agrees"
    if compared.modules and compared.modules.resolution is not None:
        return Judgement("rounding", reasons.modules_agree(weakest, compared, compared.modules))
    if doubt(weakest) is Doubt.BEYOND_HELP or (needs_float64 and not float64_agrees):
        return Judgement("inconclusive", reasons.unresolved(weakest, evidence, compared))
    judgement = judge_harmless_differences(comparison, eager, sides)
    if needs_float64:
        return judgement.followed_by(reasons.cleared(weakest, eager))
    return judgement


def judge_harmless_differences(
    comparison: Comparison, eager: EagerRun, sides: SideNames
) -> Judgement:
    undefined = [output for output in comparison.outputs if output.bounds and output.bounds.open]
    if undefined or comparison.open_outputs == comparison.differing_outputs:
        shown = (undefined or comparison.outputs)[0]
        return Judgement("unstable", reasons.undefined(shown, comparison, eager, sides))
    return Judgement("rounding", reasons.rounding(comparison, eager, sides))
