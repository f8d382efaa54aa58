"""The finding on two whole runs of one script.

The runs in step, in eager, show whether the two sides compute the same. Each side's compiled calls
are judged against its own eager. The free runs only check that nothing was missed.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Optional

from .. import curves, policy, run_words
from ..evidence import Evidence
from ..verdict import CLEAN, FAILING
from ..whole_runs import GIVEN_PHASES, FreeRun, Origin, Phase, Remedy, RunDifference, RunsEvidence
from ..words import sentences, share
from . import judge

RunsFinding = Literal["identical", "rounding", "changed", "inconclusive"]


@dataclass(frozen=True)
class RunsJudgement:
    finding: RunsFinding
    reason: str
    step: Optional[int] = None
    phase: Optional[Phase] = None
    origin: Origin = field(default_factory=Origin)

    def followed_by(self, *texts: Optional[str]) -> "RunsJudgement":
        return replace(self, reason=sentences(self.reason, *texts))


def judge_other_side(evidence: Evidence) -> RunsFinding:
    """Takes the comparison of what two sides have computed in eager, from the same values."""
    verdict = judge(evidence).verdict
    if verdict in FAILING:
        return "changed"
    bounds = [output.bounds for output in evidence.outputs]
    # A result that is zero but for rounding, such as the gradient of a bias before a norm.
    vanishes = bool(bounds) and all(one and one.vanishes for one in bounds)
    return "rounding" if verdict in CLEAN or vanishes else "inconclusive"


def judge_runs(evidence: RunsEvidence) -> RunsJudgement:
    judgement = without_steps(evidence) or change_in(evidence) or doubt_about(evidence)
    judgement = judgement or agreement_of(evidence)
    is_moved = evidence.before.device_changed and evidence.after.device_changed
    return judgement.followed_by(
        run_words.tokens(evidence, judgement.finding == "rounding"),
        run_words.last_losses(evidence),
        run_words.MOVED_TO_CPU if is_moved else None,
    )


def cannot_tell(*texts: Optional[str]) -> RunsJudgement:
    return RunsJudgement("inconclusive", sentences(*texts))


def without_steps(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    """Returns the finding where the free runs leave nothing to compare."""
    before, after = runs = evidence.before, evidence.after
    if blocked := next((run for run in runs if run.problem), None):
        return cannot_tell(f"The run with {blocked.name} cannot be compared", blocked.problem)
    if before.is_distributed or after.is_distributed:
        return cannot_tell(run_words.DISTRIBUTED)
    if before.step_ends or after.step_ends or before.has_failed != after.has_failed:
        return None
    if before.has_failed:
        return cannot_tell(run_words.fails(before), run_words.fails(after))
    if slow := next((run for run in runs if run.ran_out_of_time), None):
        return cannot_tell(run_words.out_of_time(slow))
    return cannot_tell(run_words.NO_STEP)


def change_in(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    """Of several changes, the one that matters most gives the place."""
    in_eager = change_in_eager(evidence)
    if evidence.repeats is False:
        return cannot_tell(run_words.does_not_repeat(evidence.before))
    changes = [
        in_eager,
        change_in_compiled_calls(evidence),
        change_of_ending(evidence),
        lost_compilation(evidence),
        change_of_generator(evidence),
    ]
    found = [change for change in changes if change]
    if evidence.in_step and not any(one.is_change for one in evidence.in_step.differences):
        found.sort(key=lambda change: change is in_eager)
    return found[0].followed_by(*(other.reason for other in found[1:])) if found else None


def at(finding: RunsFinding, difference: RunDifference, *texts: Optional[str]) -> RunsJudgement:
    reason = sentences(run_words.difference(difference), *texts)
    return RunsJudgement(finding, reason, difference.step, difference.phase, difference.origin)


def lets_comparison_go_on(difference: RunDifference) -> bool:
    is_given = difference.kind == "values" and difference.phase in GIVEN_PHASES
    return is_given or difference.kind == "random numbers"


def change_in_eager(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    in_step = evidence.in_step
    found = [one for one in in_step.differences if one.kind != "undecided"] if in_step else []
    if in_step is None or not found:
        return None
    main = next((one for one in found if one.is_change), found[0])
    others = [run_words.difference(one) for one in found if one is not main]
    went_on = all(map(lets_comparison_go_on, found))
    return at("changed", main, *others, run_words.given_the_same(in_step) if went_on else None)


def failing_sides(evidence: RunsEvidence) -> list[tuple[FreeRun, Evidence]]:
    return [(run, one) for run, one in evidence.compiled if judge(one).verdict in FAILING]


def change_in_compiled_calls(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    failing = failing_sides(evidence)
    if len(failing) != 1:
        return None
    ((run, compiled),) = failing
    call = compiled.script.failing_call if compiled.script else None
    is_backward = bool(compiled.faults) and compiled.faults[0].role == "gradient"
    workaround = evidence.workaround
    reason = sentences(
        f"With {run.name}, the compiler gets it wrong",
        judge(compiled).reason,
        run_words.workaround(workaround) if workaround else None,
    )
    origin = Origin(operator=workaround.operator if workaround else None)
    if not call:
        return RunsJudgement("changed", reason, origin=origin)
    phase: Phase = "backward" if is_backward else "forward"
    return RunsJudgement("changed", reason, run.step_of_compiled_call(call), phase, origin)


def change_of_ending(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    before, after = evidence.before, evidence.after
    if before.has_failed == after.has_failed or before.ran_out_of_time or after.ran_out_of_time:
        return None
    failed, other = (before, after) if before.has_failed else (after, before)
    reason = sentences(run_words.fails(failed), f"With {other.name} it runs to its end")
    return RunsJudgement("changed", reason, step=len(failed.step_ends))


def compiled_share(compiled: Optional[Evidence]) -> Optional[float]:
    """Returns the share of operators that ran in graphs, in the call that left most to eager."""
    if compiled is None or compiled.proof is None:
        return None
    if judge(compiled).verdict == "uncompiled":
        return 0.0
    counted = compiled.proof.share
    if counted is None or not counted.all_operators:
        return 1.0 if compiled.proof.whole else None
    return counted.operators / counted.all_operators


def lost_compilation(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    before = compiled_share(evidence.compiled_before)
    after = compiled_share(evidence.compiled_after)
    if before is None or after is None or before - after < policy.LOST_SHARE:
        return None
    return RunsJudgement(
        "changed",
        f"Less is compiled: {share(after)} of a call's operators with {evidence.after.name}, "
        f"against {share(before)} with {evidence.before.name}.",
    )


def makes_comparable(remedy: Optional[Remedy], evidence: RunsEvidence) -> bool:
    if remedy is None or remedy.before.has_failed or remedy.after.has_failed:
        return False
    old = curves.early_distance(evidence.before.curve, evidence.after.curve)
    new = curves.early_distance(remedy.before.curve, remedy.after.curve)
    has_figures = bool(remedy.before.curve.figures and remedy.after.curve.figures)
    are_nearer = has_figures and new < policy.LEFT_BY_A_REMEDY * old
    return are_nearer or remedy.before.digests == remedy.after.digests


def draws_other_numbers(evidence: RunsEvidence) -> bool:
    """Says whether the compiler's own generator is likely to set the free runs apart."""
    before, after = evidence.before, evidence.after
    if evidence.are_equal or not evidence.compiled_calls_draw:
        return False
    draws = [one.script and one.script.fallback_random for _, one in evidence.compiled]
    only_one_side_draws = sum(map(bool, draws)) == 1
    return only_one_side_draws or not curves.part_by_rounding(
        before.curve, after.curve, evidence.band
    )


def change_of_generator(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    remedy = evidence.with_eagers_generator
    if remedy is None or not makes_comparable(remedy, evidence):
        return None
    event = evidence.before.first_other_event(evidence.after)
    all_pass = all(judge(one).verdict in CLEAN for _, one in evidence.compiled)
    reason = sentences(
        "Compiled code draws other random numbers from the same seed, such as other masks for "
        "dropout. That is no bug",
        "With the same numbers, the compiled calls are within rounding of eager"
        if all_pass
        else "",
        run_words.verified(remedy, evidence),
    )
    step = None if event is None else evidence.before.step_of(event)
    return RunsJudgement("changed", reason, step, "forward")


def doubt_about(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    """No change was found. Returns why that is no pass, if it is none."""
    runs = evidence.before, evidence.after
    if slow := next((run for run in runs if run.ran_out_of_time), None):
        return cannot_tell("No change was found so far", run_words.out_of_time(slow))
    if evidence.before.has_failed:
        failures = map(run_words.fails, runs)
        return cannot_tell("No change was found, but neither run gets to its end", *failures)
    if doubt := doubt_in_step(evidence):
        return doubt
    has_compiled = any(judge(one).verdict != "uncompiled" for _, one in evidence.compiled)
    if evidence.in_step is None and not has_compiled:
        return cannot_tell(run_words.NOTHING_COMPILED)
    if evidence.are_equal:
        return None
    return doubt_in_compiled_calls(evidence) or doubt_in_free_runs(evidence)


def doubt_in_step(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    in_step = evidence.in_step
    if in_step and in_step.differences:
        return at("inconclusive", in_step.differences[0])
    if in_step and not in_step.is_complete:
        return cannot_tell(
            f"No change was found in {run_words.extent(in_step)}, but the runs could not be kept "
            "in step to their end",
            in_step.problem,
        )
    return None


def doubt_in_compiled_calls(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    for run, compiled in evidence.compiled:
        judgement = judge(compiled)
        if judgement.verdict not in CLEAN and judgement.verdict != "uncompiled":
            return cannot_tell(
                f"The runs differ, and with {run.name} the verdict on the compiled calls is "
                f"{judgement.verdict}",
                judgement.reason,
            )
    return None


def doubt_in_free_runs(evidence: RunsEvidence) -> Optional[RunsJudgement]:
    before, after = evidence.before, evidence.after
    in_step = evidence.in_step
    if draws_other_numbers(evidence):
        return cannot_tell(
            "The compiled calls draw random numbers of their own, and the runs could not be made "
            "to draw the same"
        )
    if not evidence.compiled and not (in_step and in_step.rounded):
        return cannot_tell(run_words.UNSEEN_DIFFERENCE)
    if before.first_other_event(after) is None and len(before.events) != len(after.events):
        return cannot_tell(run_words.OTHER_LENGTH)
    is_rounding = curves.part_by_rounding(before.curve, after.curve, evidence.band)
    if is_rounding is None:
        return cannot_tell("No change was found", run_words.NO_BAND)
    if not is_rounding:
        return cannot_tell("No change was found", run_words.outside_band(before, after))
    return None


def agreement_of(evidence: RunsEvidence) -> RunsJudgement:
    in_step = evidence.in_step
    in_eager = run_words.agreement(in_step) if in_step else None
    if evidence.are_equal and not (in_step and in_step.rounded):
        failing = [f"On both sides: {judge(one).reason}" for _, one in failing_sides(evidence)]
        reason = sentences(run_words.identical(evidence.before), in_eager, *failing[:1])
        return RunsJudgement("identical", reason)

    judged = [(run, one, judge(one)) for run, one in evidence.compiled]
    of_compiled = [
        run_words.compiled_calls(run, one.compared_calls, judgement.verdict)
        for run, one, judgement in judged
    ]
    of_compiled += dict.fromkeys(one.text for *_, found in judged for one in found.limitations)
    remedy = evidence.with_eagers_casts
    casts = None
    if remedy and makes_comparable(remedy, evidence):
        casts = sentences(
            "Most of it comes from the casts to 16 bits, which eager makes after each operator and "
            "compiled code leaves out",
            run_words.verified(remedy, evidence),
        )
    opening = "The runs differ only by rounding" + (
        ", which training carries on from step to step" if evidence.before.has_optimizer else ""
    )
    return RunsJudgement("rounding", sentences(opening, casts, in_eager, *of_compiled))
