"""The evidence where one side raises, or both do."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...core import policy, words
from ...core.evidence import (
    Compared,
    Comparison,
    Evidence,
    Mismatch,
    Output,
    Raised,
    Stage,
    Undecidable,
)
from ...core.judge.failures import has_lost_gpu, is_rejection_of_program
from ..numerics.facts import ProgramFacts
from ..numerics.noise import Noise
from ..numerics.observe import Observation
from ..numerics.pairing import mode_faults
from ..numerics.precision import Precision
from ..numerics.replay import Replay
from ..sides.candidate import Candidate
from ..sides.case import C, Case
from .operator_rules import with_broken_rule
from .request import Request
from .sides import describe_eager, run_candidate


def examine_candidates_exception(
    case: C, candidate: Candidate[C], error: BaseException, request: Request
) -> Evidence:
    """Eager has returned."""
    failure = case.describe_failure(error)
    evidence = candidate.evidence(failure)
    if has_lost_gpu(failure):  # Not even eager's results can be read any more.
        return replace(evidence, stage=Stage.COMPILED, result=Raised(failure))
    if runs_with_own_generator(case, candidate):
        reason = (
            "the compiled program runs, but raises with fallback_random, "
            "which comparing random results needs"
        )
        return Evidence(result=Undecidable(f"{reason}: {words.exception(failure)}"))
    if not candidate.is_rewrite:
        evidence = with_broken_rule(evidence, case)
    raised = Raised(failure, describe_eager(case, candidate, request), undefined_cause(case, error))
    return replace(evidence, stage=Stage.COMPILED, result=raised)


def runs_with_own_generator(case: C, candidate: Candidate[C]) -> bool:
    """Whether it runs without the setting that we imposed, as it would for its user."""
    if not candidate.uses_eagers_generator or candidate.must_draw_as_eager:
        return False
    with candidate.own_generator() as own:
        if own is None:
            return False
        own.prepare(case)
        return run_candidate(case, own).error is None


def examine_eagers_exception(case: C, candidate: Candidate[C], request: Request) -> Evidence:
    """A program that eager rejects is broken, unless the compiler lets it through."""
    error = case.first.error
    assert error
    failure = case.describe_failure(error)
    broken = Evidence(Stage.EAGER, Raised(failure))
    # Another program may take more than the reference does, and a cast is our doing.
    if candidate.is_rewrite or case.is_cast or not is_rejection_of_program(failure):
        return broken
    request.enter(Stage.AFTER_EAGER_RAISED)
    try:
        candidate.prepare(case)
        compiled = run_candidate(case, candidate)
    except Exception:  # This candidate cannot be tried here.
        return broken
    request.enter(Stage.JUDGE)
    faults = (
        ending_faults(case.first, compiled)
        if compiled.error is None or request.caller_may_catch
        else []
    )
    if not faults:
        return broken
    if compiled.error is None and (cause := undefined_cause(case, error)):
        return Evidence(Stage.EAGER, Raised(failure, undefined_failure=cause))
    if compiled.error is None and not always_raises(case):
        reason = (
            f"eager raises {words.exception(failure)}, and the compiled program returns a result"
        )
        return Evidence(
            result=Undecidable(f"{reason}, but so does eager on another run or with other rounding")
        )
    compared = Compared(Comparison.of_faults(faults), describe_eager(case, candidate, request))
    return replace(candidate.evidence(None), stage=Stage.DONE, result=compared)


def ending_faults(eager: Observation, compiled: Observation) -> list[Output]:
    faults = mode_faults(eager, compiled)
    if not isinstance(compiled.error, type(eager.error)):
        raised = type(compiled.error).__name__ if compiled.error else ""
        mismatch = Mismatch("exception", type(eager.error).__name__, raised)
        faults.insert(0, Output.of_mismatch(eager.failed_call, "the call", "state", mismatch))
    return faults


def replay_returns(case: Case, seed: int, facts: ProgramFacts | None = None) -> bool:
    try:
        case.replay((), Replay(Noise(seed, 1), Precision(), facts))
    except Exception:
        case.release()
        return False
    return True


def always_raises(case: Case) -> bool:
    if case.observe_first().error is None:
        return False
    return not any(replay_returns(case, seed) for seed in range(policy.FEWEST_REPLAYS))


def undefined_cause(case: Case, error: BaseException) -> str | None:
    """The operator that may as well raise on the operands that the program gives it, and why."""
    if not isinstance(error, torch.linalg.LinAlgError):
        return None
    facts = ProgramFacts()
    replay_returns(case, 0, facts)
    return next((name for name, undefined in facts.undefined.items() if undefined.may_raise), None)
