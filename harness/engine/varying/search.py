"""Trying variants of an input within a budget, and putting together what they show."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from ...core.evidence import Compared, Evidence, Raised, RunConditions, Stage
from ...core.judge import judge
from ...core.judge.failures import is_too_slow
from ...core.variants import (
    Change,
    FailingVariant,
    RefusedVariant,
    Trials,
    VariantKind,
    VariantRow,
    Variants,
    Variation,
)
from ...core.verdict import CLEAN, COMPARED, FAILING
from ...core.words import count, exception, listing, sentences
from .attempts import AttemptLog, Attempts, Tried
from .causes import cause_of, distinct
from .layouts import SHARED
from .narrowing import NAMED_CONTRASTS, Narrowing
from .plan import VariantPlan
from .sides import Sides

SHARE_FOR_NARROWING = 0.5  # It may take this part of the budget again.
MOST_OF_KNOWN_FAILURE = 24  # Variants that outline a failure of the given input.
MOST_FAILING = 5
MOST_OF_ONE_CAUSE = 3  # After so many failures, no more variants like them are tried.
MOST_ROWS = 14
MOST_REFUSALS = 5


def can_be_varied(given: Evidence) -> bool:
    """Whether the reference takes the given input, and the candidate could be set against it."""
    verdict = judge(given).verdict
    reference_raises = any(fault.kind == "exception" for fault in given.faults)
    # Then no input compares.
    draws_otherwise = given.generator is not None and given.generator.other_draws
    was_compared = given.comparison is not None and verdict in COMPARED and not reference_raises
    is_too_large = given.rewrite is not None and is_too_slow(given.failure)
    return (was_compared and not draws_otherwise) or verdict == "crashes" or is_too_large


def graphs_in(evidence: Evidence) -> int:
    return evidence.compilation.graphs if evidence.compilation else 0


def count_trials(trials: list[Tried]) -> Trials:
    run = [trial for trial in trials if trial.outcome != "invalid"]
    comparisons = [trial.evidence.comparison for trial in run if trial.evidence.comparison]
    verdicts = collections.Counter(trial.verdict for trial in run)
    new_graphs = graphs_in(run[-1].evidence) - graphs_in(run[0].evidence) if run else 0
    return Trials(
        run=len(run),
        differing=sum(comparison.differing_outputs > 0 for comparison in comparisons),
        diverging=verdicts["diverges"],
        crashing=verdicts["crashes"],
        unusable=len(trials) - len(run),
        inconclusive=verdicts["inconclusive"],
        outside_tolerance=sum(bool(comparison.outside_tolerance) for comparison in comparisons),
        new_graphs=new_graphs,
    )


def in_place_of(given: Evidence, other: Evidence) -> Evidence:
    """A variant's evidence, with what lets the given input's eager results be compared across
    releases.
    """
    result = other.result
    if isinstance(result, (Raised, Compared)) and result.eager and given.eager:
        result = replace(result, eager=replace(result.eager, eager_answer=given.eager.eager_answer))
    if isinstance(result, Compared) and given.comparison:
        comparison = replace(result.comparison, eager_error_norm=given.comparison.eager_error_norm)
        result = replace(result, comparison=comparison)
    other = other.under(RunConditions(reduced_precision=given.conditions.reduced_precision))
    return replace(other, result=result, limitations=given.limitations)


def order_of(tried: Tried) -> tuple[object, ...]:
    change = tried.change
    return (
        change != Change(),
        change.second_call,
        change.dtype or "",
        [resize.size for resize in change.sizes],
    )


class Search:
    """The log already has the given input."""

    def __init__(
        self,
        sides: Sides,
        variation: Variation,
        log: AttemptLog,
        enter: Callable[[Stage], None],
        spent: float = 0.0,
    ) -> None:
        self.started = time.monotonic() - spent
        self.deadline = self.started + variation.seconds
        self.variation = variation
        self.attempts = Attempts(sides, variation, log, enter)
        self.given = self.attempts.attempt(Change())
        self.trials: list[Tried] = []
        self.is_finished = True
        self.narrowings: list[Narrowing] = []  # One for each kind of failure.

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    @property
    def variants(self) -> list[Tried]:
        return [tried for tried in self.attempts.tried.values() if tried is not self.given]

    def with_outcome(self, outcome: str) -> list[Tried]:
        return [tried for tried in self.variants if tried.outcome == outcome]

    def run(self) -> Evidence:
        attempt = self.attempts.attempt
        # With the time up, the plan may not reach them again.
        for earlier in list(self.attempts.log.known.values()):
            attempt(earlier.change)
        self.trials = [
            attempt(Change(values="fresh", draw=number)) for number in range(self.variation.trials)
        ]
        for change in self.variation.changes:
            attempt(change)
        if self.variation.explores:
            self.explore()
            self.deadline = (
                min(time.monotonic(), self.deadline) + SHARE_FOR_NARROWING * self.variation.seconds
            )
            self.narrow()
        return self.evidence()

    def has_seen_enough(self) -> bool:
        """A report on torch.compile is about one bug.

        The author of a kernel wants to know of all.
        """
        if self.given.outcome == "failed":
            return len(self.variants) - len(self.with_outcome("invalid")) >= MOST_OF_KNOWN_FAILURE
        failed = [tried.change for tried in self.with_outcome("failed")]
        fails_with_any = any(change.values == "fresh" and not change.sizes for change in failed)
        return bool(failed) and (fails_with_any or not self.attempts.sides.is_hand_written)

    def is_known_to_fail(self, change: Change) -> bool:
        alike = [
            tried
            for tried in self.with_outcome("failed")
            if cause_of(tried.change) == cause_of(change)
        ]
        return self.given.outcome != "failed" and len(alike) >= MOST_OF_ONE_CAUSE

    def explore(self) -> None:
        if self.given.outcome != "failed" and self.has_seen_enough():
            return
        for change in VariantPlan(self.attempts, self.has_time).changes(
            is_brief=self.given.outcome == "failed"
        ):
            if not self.has_time() and repr(change) not in self.attempts.log.known:
                break
            if not self.is_known_to_fail(change):
                self.attempts.attempt(change)
            if self.has_seen_enough():
                return
        self.is_finished = self.has_time()

    def narrow(self) -> None:
        if self.given.outcome == "failed":
            self.narrowings = [Narrowing(self.attempts, self.given, self.has_time)]
            passing = [
                tried.change for tried in self.with_outcome("passed") if not tried.change.is_empty
            ]
            resized = [
                change
                for change in passing
                if len(change.sizes) == 1 and cause_of(change) == "sizes"
            ]
            for change in resized[:1]:
                self.narrowings[0].explore_sizes(
                    change, passing=change.sizes[0].size, failing=change.sizes[0].given
                )
            return
        narrowings = [
            Narrowing(self.attempts, one, self.has_time)
            for one in distinct(self.with_outcome("failed"))
        ]
        for narrowing in narrowings:
            narrowing.drop_parts()
        by_failure = {id(narrowing.failure): narrowing for narrowing in narrowings}
        kinds = distinct([narrowing.failure for narrowing in narrowings])
        self.narrowings = [by_failure[id(tried)] for tried in kinds[:MOST_FAILING]]
        for narrowing in self.narrowings:
            narrowing.run()

    def failures(self) -> list[Tried]:
        """One of each kind. The first is the one that the cell shows."""
        narrowed = [
            narrowing.failure
            for narrowing in self.narrowings
            if narrowing.failure is not self.given
        ]
        if narrowed and self.given.outcome != "failed" and self.attempts.sides.is_hand_written:
            return narrowed
        by_key: dict[object, Tried] = {}
        for tried in (*narrowed, *self.with_outcome("failed")):
            by_key.setdefault(tried.key, tried)
        return list(by_key.values())[:MOST_FAILING]

    def shown(self) -> Tried:
        """The given input must not hide a variant with a worse verdict, so that takes its place.

        An extreme variant often leaves a result to rounding alone, which is as good as undefined.
        So an undecided one counts only if it is like the given input, was asked for by name, or
        never came to an end.
        """
        given = self.given
        if given.verdict in FAILING:
            return given
        ordinary = [
            one
            for one in self.variants
            if one.change.is_like_given or one.change in self.variation.changes
        ]
        undecided = [tried for tried in self.variants if tried.was_stopped]
        undecided += [
            tried
            for tried in ordinary
            if tried.outcome == "undecided" and tried.verdict not in FAILING
        ]
        rounded = [tried for tried in self.with_outcome("passed") if tried.verdict == "rounding"]
        worse = [*self.failures(), *(undecided if given.verdict in CLEAN else [])]
        worse += rounded if given.verdict == "identical" and self.variation.explores else []
        return worse[0] if worse else given

    def evidence(self) -> Evidence:
        shown = self.shown()
        evidence = (
            self.given.evidence
            if shown is self.given
            else in_place_of(self.given.evidence, shown.evidence)
        )
        return replace(evidence, variants=self.summary(shown))

    def summary(self, shown: Tried) -> Variants:
        outcomes = collections.Counter(tried.outcome for tried in self.variants)
        kinds = collections.Counter(
            tried.change.kind for tried in self.variants if tried.outcome != "invalid"
        )
        refusals: dict[str, RefusedVariant] = {}
        for tried in self.with_outcome("refused"):
            assert tried.evidence.failure
            message = exception(tried.evidence.failure)[:120]
            refusals.setdefault(
                f"{tried.change.kind} {tried.evidence.failure.type}",
                RefusedVariant(tried.text, message),
            )
        by_kind: dict[str, int] = {
            kind: kinds[kind] for kind in get_args(VariantKind) if kinds[kind]
        }
        failing = [
            FailingVariant(tried.text, tried.verdict, tried.change) for tried in self.failures()
        ]
        table = [VariantRow(tried.text, tried.verdict) for tried in self.table()]
        trials = count_trials(self.trials) if self.trials else None
        return Variants(
            given=self.given.verdict,
            tried=sum(kinds.values()),
            failed=outcomes["failed"],
            refused=outcomes["refused"],
            undecided=outcomes["undecided"],
            invalid=outcomes["invalid"],
            finished=self.is_finished,
            seconds=round(time.monotonic() - self.started, 2),
            options=self.variation.options(),
            kinds=by_kind,
            failing=failing,
            refusals=list(refusals.values())[:MOST_REFUSALS],
            condition=self.condition(),
            table=table,
            shown=None if shown is self.given else shown.text,
            trials=trials,
        )

    def condition(self) -> str | None:
        if self.given.outcome != "failed":
            if self.narrowings:
                first, *others = self.narrowings
                apart = [
                    f"Separately, it {one.failure.verdict} with {one.failure.text}."
                    for one in others
                ]
                return sentences(first.condition(), *apart, self.how_to_declare())
            return next((f"It fails with {tried.text}." for tried in self.failures()), None)
        passing = self.with_outcome("passed")
        decided = len(passing) + len(self.with_outcome("failed"))
        if not decided or not self.narrowings:
            return None
        by_kind = {
            tried.change.kind: tried for tried in reversed(passing) if not tried.change.is_empty
        }
        examples = "; with ".join(tried.text for tried in list(by_kind.values())[:NAMED_CONTRASTS])
        return sentences(
            f"It also fails with {decided - len(passing)} of "
            f"{count(decided, 'variant')} of the input.",
            self.narrowings[0].rule,
            examples and f"It passes with {examples}.",
        )

    def how_to_declare(self) -> str | None:
        changes = [narrowing.failure.change for narrowing in self.narrowings]
        needed = {
            "`contiguous`": any(
                change.layout not in (None, "offset", SHARED) for change in changes
            ),
            "`unbroadcast`": any(cause_of(change) == "broadcasting" for change in changes),
        }
        names = listing(name for name, is_needed in needed.items() if is_needed)
        is_of_use = names and self.attempts.sides.is_hand_written
        return (
            f"If it is not meant to take such operands, declare them {names}."
            if is_of_use
            else None
        )

    def table(self) -> list[Tried]:
        """What fails and what does not, with as many of the one as of the other where there are
        enough.
        """
        if not self.narrowings:
            return []
        known = self.variants if self.given.outcome == "failed" else []
        seen = [tried for narrowing in self.narrowings for tried in narrowing.seen.values()]
        nearest = {
            repr(tried.change): tried
            for tried in (*(one.failure for one in self.narrowings), *seen, *known)
        }
        rows = [tried for tried in nearest.values() if tried is not self.given]
        failed = [tried for tried in rows if tried.outcome == "failed"]
        passed = [tried for tried in rows if tried.outcome == "passed"]
        chosen = [*failed[: max(MOST_ROWS // 2, MOST_ROWS - len(passed))], *passed][:MOST_ROWS]
        return sorted([self.given, *chosen], key=order_of)
