"""A second look in float64, for differences that the check in the program's own dtype could not
resolve.
"""

from __future__ import annotations

from dataclasses import replace

from ...core import policy
from ...core.evidence import Compared, Comparison, Output, WideRun
from ...core.failures import Refusal, trouble
from ...core.judge.doubt import Doubt, doubt
from ..numerics.compare import CompareOptions, compare
from ..numerics.envelope import finite_gap, finite_rms, rms, unequal
from ..numerics.observe import Key, Observation
from ..numerics.openness import comparable
from ..sides.candidate import Candidate
from ..sides.case import C
from .request import Request

WIDEST_TYPES = {"float64", "complex128", "bool", "int64", "int32"}


def with_second_look(
    compared: Compared, case: C, candidate: Candidate[C], request: Request
) -> Compared:
    """Where float64 shows a fault, its comparison takes the place of the first."""
    doubtful = {key_of(output): output for output in compared.comparison.outputs if doubt(output)}
    if not doubtful or (recompiled := candidate.recompiled()) is None:
        return compared
    if "float64" in case.first.dtypes and case.first.dtypes <= WIDEST_TYPES:
        return replace(compared, wide=WideRun("unclear"))
    wide_case = case.in_float64()
    try:
        # It raises for what a GPU would assert on or misread in a plain run.
        if case.first.devices - {"cpu"}:
            case.reference((), None)
        compiled = run_in_float64(wide_case, recompiled)
    except Exception as error:
        return replace(compared, wide=WideRun("failed", trouble(error)))
    erase_small_differences(wide_case.first, compiled, case.first)
    comparison = compare(
        wide_case, compiled, CompareOptions(listed=None, for_report=request.for_report)
    )
    wide = outcome_of(comparison, doubtful)
    if wide.outcome != "differs":
        return replace(compared, wide=wide)
    return replace(
        compared,
        wide=wide,
        comparison=replace(comparison, outputs=comparison.outputs[: request.listed]),
    )


def key_of(output: Output) -> Key:
    return output.call, output.path


def run_in_float64(case: C, candidate: Candidate[C]) -> Observation:
    if case.first.error:
        raise case.first.error
    case.release()
    try:
        candidate.prepare(case)
        compiled = candidate.run(case)
    finally:
        candidate.release()
    proof = candidate.evidence(None).proof
    if not proof or proof.lacking or not proof.whole:
        raise Refusal("it was not compiled")
    return compiled


def erase_small_differences(eager: Observation, compiled: Observation, narrow: Observation) -> None:
    for key, value in eager.values.items():
        pair = comparable(value, compiled.values.get(key))
        if pair is None:
            continue
        # For a result that is truly 0.
        scale = max(finite_rms(pair[0]), finite_rms(narrow.values.get(key)))
        both_finite = pair[0].isfinite() & pair[1].isfinite()
        differs_where_not_finite = (unequal(*pair) & ~both_finite).any()
        if (
            not differs_where_not_finite
            and rms(finite_gap(*pair)) <= policy.SAME_IN_FLOAT64 * scale
        ):
            compiled.values[key] = value


def outcome_of(wide: Comparison, doubtful: dict[Key, Output]) -> WideRun:
    """Only the results that were in doubt count."""
    pairs = [
        (doubtful[key_of(output)], output) for output in wide.outputs if key_of(output) in doubtful
    ]
    if any(convicts(*pair) for pair in pairs):
        return WideRun("differs")
    return WideRun("agrees" if all(clears(*pair) for pair in pairs) else "unclear")


def convicts(narrow: Output, wide: Output) -> bool:
    """Without replays, float64 has no bound either.

    It then convicts only what was further off to begin with.
    """
    has_measured_bound = wide.bounds is None or wide.bounds.replayed
    return wide.is_fault and (has_measured_bound or is_further_off_than_eager(narrow))


def clears(narrow: Output, wide: Output) -> bool:
    """What vanishes in float64 is all rounding error there too,
    so it only has to be within bounds.
    """
    vanishes = narrow.bounds is not None and narrow.bounds.vanishes
    return not wide.is_fault and (vanishes or doubt(wide) <= Doubt.SLIGHT)


def is_further_off_than_eager(output: Output) -> bool:
    differences = output.differences
    if differences is None or differences.eager_error is None:
        return False
    return (differences.compiled_error or 0) > policy.FURTHER_OFF_FACTOR * differences.eager_error
