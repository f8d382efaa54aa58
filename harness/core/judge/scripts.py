"""What a script's own ending adds to the verdict on its worst call.

A script that fails only with the compiler never passes unexplained. RULES has one row for each
case.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Optional

from .. import script_words
from ..evidence import Death, Evidence, Raised, RunConditions, ScriptRun, Stage
from ..verdict import CLEAN, FAILING, Verdict
from .failures import judge_death, judge_exception
from .judgement import Judgement
from .runs import judge_run

# The innermost frame of a failure that is the compiler's, and not a check of the script's.
COMPILERS_FRAME = re.compile(
    r'^[^"]*/(torch/(_inductor|_dynamo(?!/repro|/test)|_functorch|autograd)|kernels/\w\w)/'
)


def contradicts(script: ScriptRun) -> bool:
    """Whether the script fails because of the compiler, and not of itself or of our watching."""
    ending = script.unwatched or script.ending
    if ending.status == 0 or script.without_compiler is None:
        return False
    return not ending.is_like(script.without_compiler)


def expects_eagers_numbers(script: ScriptRun) -> bool:
    """It passes with eager's random numbers.

    With others it fails in the same way, even without the compiler.
    """
    return script.unwatched is not None and script.unwatched.is_like(
        script.with_other_random_numbers
    )


def is_too_tight(script: ScriptRun) -> bool:
    return script.without_compiler is not None and script.without_compiler.is_like(
        script.with_eager_values
    )


def fails_unexplained(script: ScriptRun) -> bool:
    """It fails only with the compiler, and its own check is not to blame."""
    return contradicts(script) and not is_too_tight(script) and not expects_eagers_numbers(script)


def remark_on_check(script: ScriptRun) -> str:
    if expects_eagers_numbers(script):
        return script_words.EXPECTS_EAGERS_NUMBERS
    return script_words.TOO_TIGHT if is_too_tight(script) else ""


def overrules(script: ScriptRun, its_own: Verdict, bundles: Verdict) -> bool:
    """Whether a script's verdict takes the place of its bundle's."""
    if its_own in FAILING:
        return True
    if its_own == "inconclusive" and fails_unexplained(script):
        return True
    if bundles == "broken" and script.ending.status == 0:  # What fails is the recording.
        return True
    if bundles not in CLEAN:
        return bundles in ("broken", "uncompiled") and its_own in CLEAN
    if its_own in CLEAN or its_own == "skipped":
        return False
    # A bundle's pass says nothing of what it does not hold, nor of what could not be seen of the
    # script.
    was_not_seen = its_own in ("error", "timeout") or bool(
        script.unjudged or script.differs_from_copy
    )
    return was_not_seen or script.unrecorded is not None


class ScriptFacts:
    """The questions that the rules ask, and the answers that they give."""

    def __init__(self, evidence: Evidence, script: ScriptRun) -> None:
        self.evidence = evidence
        self.script = script
        self.ending = script.unwatched or script.ending  # As its user would see it.
        self.has_judged_call = evidence.result is not None
        self.worst = Judgement("inconclusive", "No call could be compared.")
        if self.has_judged_call:
            self.worst = judge_run(evidence)
        self.call_fails = self.worst.verdict in FAILING

    def ends_in_compiler(self) -> bool:
        if self.ending.failure is None:
            return False
        innermost_frame = self.ending.failure.traceback.rpartition('  File "')[2]
        return bool(COMPILERS_FRAME.search(innermost_frame))

    def breaks_rule(self) -> bool:
        return self.worst.verdict == "broken" and self.evidence.broken_rule is not None

    def was_cut_short(self) -> bool:
        if self.worst.verdict in ("skipped", "error", "timeout", "broken"):
            return True
        return self.worst.verdict == "inconclusive" and self.evidence.failure is not None

    def cannot_build_kernels(self) -> bool:
        return not self.call_fails and bool(
            self.script.ending.failure and self.evidence.conditions.toolchain_broken
        )

    def had_write_refused(self) -> bool:
        return not self.call_fails and bool(
            self.script.ending.failure and self.script.write_refused
        )

    def has_uncaught_mistake(self) -> bool:
        """Both sides raise, each in its own words, and the script ends in the same place without
        the compiler.
        """
        plain = self.script.without_compiler
        if plain is None or not plain.status or plain.lines[:1] != self.ending.lines[:1]:
            return False
        mismatches = [fault.mismatch for fault in self.evidence.faults if fault.mismatch]
        if any(mismatch.kind == "exception" and mismatch.compiled for mismatch in mismatches):
            return True
        raises_on_same_line = (
            bool(plain.lines) and plain.lines == self.ending.lines and contradicts(self.script)
        )
        return not self.call_fails and (self.ends_in_compiler() or raises_on_same_line)

    def has_state_that_copies_lack(self) -> bool:
        return self.call_fails and bool(self.script.differs_from_copy)

    def has_failing_call(self) -> bool:
        return self.call_fails

    def ends_on_undefined_result(self) -> bool:
        raised = self.evidence.raised
        uncaught = self.ending.failure
        if raised is None or uncaught is None or self.evidence.stage is not Stage.COMPILED:
            return False
        return bool(raised.undefined_failure) and raised.failure.type == uncaught.type

    def is_killed_only_with_compiler(self) -> bool:
        return (
            contradicts(self.script) and (self.ending.status or 0) < 0 and not self.ending.failure
        )

    def raises_in_compiler(self) -> bool:
        return contradicts(self.script) and self.ends_in_compiler()

    def fails_unexplained(self) -> bool:
        return fails_unexplained(self.script)

    def fails_only_when_watched(self) -> bool:
        return (
            bool(self.script.ending.status) and not self.ending.status and not self.has_judged_call
        )

    def compiles_nothing(self) -> bool:
        script = self.script
        has_seen_call = script.calls and (script.judged or script.unjudged)
        return not contradicts(script) and not has_seen_call

    def fails_before_any_verdict(self) -> bool:
        has_seen_call = self.has_judged_call or bool(self.script.unjudged)
        return not contradicts(self.script) and bool(self.ending.status) and not has_seen_call

    def has_unjudged_call(self) -> bool:
        return bool(self.script.unjudged) and (
            self.worst.verdict in CLEAN or not self.has_judged_call
        )


def as_written(judgement: Judgement, place: Optional[str] = None) -> Judgement:
    return judgement.followed_by(script_words.origin(place))


def cut_short(facts: ScriptFacts) -> Judgement:
    return facts.worst.followed_by(script_words.until_then(facts.script))


def broken_toolchain(facts: ScriptFacts) -> Judgement:
    assert facts.script.ending.failure
    return judge_exception(Raised(facts.script.ending.failure), facts.evidence, cast=False)


def refused_write(facts: ScriptFacts) -> Judgement:
    return Judgement("error", script_words.write_refused(facts.script))


def uncaught_mistake(facts: ScriptFacts) -> Judgement:
    assert facts.script.without_compiler
    without_compiler = replace(facts.script, ending=facts.script.without_compiler)
    return Judgement("broken", script_words.no_calls(without_compiler))


def uncopied_state(facts: ScriptFacts) -> Judgement:
    return Judgement("inconclusive", script_words.differs_from_copy(facts.script))


def failing_call(facts: ScriptFacts) -> Judgement:
    return as_written(facts.worst, facts.evidence.place)


def undefined_result(facts: ScriptFacts) -> Judgement:
    return as_written(facts.worst, facts.evidence.place).followed_by(script_words.ENDS_THERE)


def killed_process(facts: ScriptFacts) -> Judgement:
    return as_written(judge_death(Death(facts.ending.status, facts.script.output), Stage.COMPILED))


def compilers_exception(facts: ScriptFacts) -> Judgement:
    assert facts.ending.failure
    evidence = Evidence(
        Stage.COMPILED, conditions=RunConditions(interpreted=facts.evidence.conditions.interpreted)
    )
    return as_written(judge_exception(Raised(facts.ending.failure), evidence, cast=False))


def unexplained_failure(facts: ScriptFacts) -> Judgement:
    return Judgement("inconclusive", script_words.unexplained(facts.script, facts.worst.reason))


def disturbed_by_watching(facts: ScriptFacts) -> Judgement:
    return Judgement("inconclusive", script_words.only_watched(facts.script))


def nothing_judged(facts: ScriptFacts) -> Judgement:
    return Judgement(
        "broken" if facts.ending.status else "uncompiled", script_words.no_calls(facts.script)
    )


def remark_on_pass(facts: ScriptFacts) -> str:
    if facts.worst.verdict in CLEAN and contradicts(facts.script):
        return remark_on_check(facts.script)
    return ""


def unjudged_call(facts: ScriptFacts) -> Judgement:
    return Judgement(
        "inconclusive", f"In the script as written, {facts.script.unjudged[0]}"
    ).followed_by(remark_on_pass(facts))


def worst_call(facts: ScriptFacts) -> Judgement:
    judgement = as_written(facts.worst, facts.evidence.place).followed_by(
        script_words.worst_of(facts.script)
    )
    if facts.worst.verdict in CLEAN:
        return judgement.followed_by(remark_on_pass(facts))
    return judgement


# The first row whose condition holds gives the verdict. Where none does, it is that of the worst
# call.
RULES: list[tuple[Callable[[ScriptFacts], bool], Callable[[ScriptFacts], Judgement]]] = [
    (ScriptFacts.breaks_rule, failing_call),
    (ScriptFacts.was_cut_short, cut_short),
    (ScriptFacts.cannot_build_kernels, broken_toolchain),
    (ScriptFacts.had_write_refused, refused_write),
    (ScriptFacts.has_uncaught_mistake, uncaught_mistake),
    (ScriptFacts.has_state_that_copies_lack, uncopied_state),
    (ScriptFacts.has_failing_call, failing_call),
    (ScriptFacts.ends_on_undefined_result, undefined_result),
    (ScriptFacts.is_killed_only_with_compiler, killed_process),
    (ScriptFacts.raises_in_compiler, compilers_exception),
    (ScriptFacts.fails_unexplained, unexplained_failure),
    (ScriptFacts.fails_only_when_watched, disturbed_by_watching),
    (ScriptFacts.compiles_nothing, nothing_judged),
    (ScriptFacts.fails_before_any_verdict, nothing_judged),
    (ScriptFacts.has_unjudged_call, unjudged_call),
]


def judge_script(evidence: Evidence, script: ScriptRun) -> Judgement:
    """The evidence is that of its worst call."""
    facts = ScriptFacts(evidence, script)
    answer = next((answer for applies, answer in RULES if applies(facts)), worst_call)
    return answer(facts).followed_by(script_words.withheld(script))
