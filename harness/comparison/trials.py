"""`--trials`: examining a bundle on fresh inputs too."""

from __future__ import annotations

import collections
import random
from dataclasses import replace
from pathlib import Path

import torch

from ..core.evidence import Evidence, Trials
from ..core.judge import judge
from ..core.verdict import CLEAN, FAILING
from ..subjects.bundle_case import BundleCase
from ..subjects.candidates import BundleCandidate
from ..subjects.codec import StoredCall
from ..subjects.fresh_inputs import fresh_calls
from .examination import examine
from .request import Request


class TrialLog:
    """Counts the trials, and keeps the first that fails or else the first that is inconclusive."""

    def __init__(self, saved_input: Path) -> None:
        self.saved_input = saved_input
        self.counts = collections.Counter[str]()
        self.failing: Evidence | None = None
        self.inconclusive: Evidence | None = None

    def add(self, number: int, evidence: Evidence, calls: list[StoredCall]) -> None:
        verdict = judge(evidence).verdict
        comparison = evidence.comparison
        has_failed = evidence.failure is not None and verdict not in CLEAN
        self.counts["run"] += 1
        self.counts["crashing"] += has_failed
        self.counts["diverging"] += verdict == "diverges"
        self.counts["inconclusive"] += verdict == "inconclusive"
        self.counts["differing"] += bool(comparison and comparison.differing_outputs)
        self.counts["outside_tolerance"] += bool(comparison and comparison.outside_tolerance)
        if self.failing:
            return
        if has_failed or verdict == "diverges":
            self.failing = replace(evidence, failing_trial=number)
        elif verdict == "inconclusive" and not self.inconclusive:
            self.inconclusive = replace(evidence, inconclusive_trial=number)
        else:
            return
        torch.save({"__calls__": calls}, self.saved_input)

    def beside(self, stored: Evidence) -> Evidence:
        """The stored input must not hide a trial with a worse verdict, so that takes its place."""
        verdict = judge(stored).verdict
        worst = stored
        if self.failing and verdict not in FAILING:
            worst = self.failing
        elif self.inconclusive and verdict in CLEAN:
            worst = self.inconclusive
        trials = Trials(**self.counts, stored_inconclusive=verdict == "inconclusive" or None)
        return replace(worst, eager=stored.eager, trials=trials)


def graphs_in(evidence: Evidence) -> int:
    return evidence.compilation.graphs if evidence.compilation else 0


def run_trials(case: BundleCase, candidate: BundleCandidate, request: Request, count: int, log: TrialLog) -> None:
    for number in range(1, count + 1):
        seed = random.Random(f"{case.program.seed}/{number - 1}").getrandbits(32)
        trial = case.with_calls(fresh_calls(case.program.calls, seed))
        if trial.first.error:
            log.counts["unusable"] += 1
            case.release()
            continue
        is_compiled_already = candidate.built is not None
        graphs_before = graphs_in(candidate.evidence(None))
        evidence = examine(trial, candidate, request)
        if is_compiled_already:
            log.counts["new_graphs"] += graphs_in(evidence) - graphs_before
        log.add(number, evidence, trial.program.calls)
        case.held = trial.held  # A run may have had to build it again.
