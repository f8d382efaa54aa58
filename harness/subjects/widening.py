"""A second look in float64, for differences that the check in the program's own dtype could not resolve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..core.evidence import Comparison, Output, Proof, WideRun
from ..core.judge import Doubt, doubt
from ..numerics.compare import Comparer, trouble
from ..numerics.envelope import finite_gap, finite_rms, rms, unequal
from ..numerics.observe import Observation
from ..numerics.openness import comparable
from ..numerics.precision import Precision
from .candidates import Candidate
from .eager import Eager, EagerSide
from .program import Program
from .run import Run

# Compilers keep some constants in float32 whatever the dtype. No narrower program could show so small a difference.
SAME = 2.0**-21


def erase_small_differences(eager: Observation, compiled: Observation, narrow: Observation) -> None:
    for key, value in eager.values.items():
        if pair := comparable(value, compiled.values.get(key)):
            scale = max(finite_rms(pair[0]), finite_rms(narrow.values.get(key)))  # Where the result is truly 0.
            alike_finite = not (unequal(*pair) & ~(pair[0].isfinite() & pair[1].isfinite())).any()
            if alike_finite and rms(finite_gap(*pair)) <= SAME * scale:
                compiled.values[key] = value


def further_off(output: Output) -> bool:
    found = output.differences
    return bool(found and found.eager_error is not None and (found.compiled_error or 0) > 2 * found.eager_error)


def judge_bundle_wide(
    program: Program, candidate: Candidate, narrow: Observation, found: Comparison
) -> tuple[WideRun, Comparison]:
    side = EagerSide(program.in_float64())

    def run_candidate(eager: Observation) -> tuple[Observation, Proof | None]:
        side.follows = eager
        side.release()
        try:
            instance = side.program.instantiate()
            compiled = candidate.observe(Run(side.program, instance, candidate.build(instance), follows=eager))
        finally:
            candidate.release()
        return compiled, candidate.evidence(None).proof

    return judge_wide(side, run_candidate, narrow, found)


def judge_wide(
    side: Eager,
    run_candidate: Callable[[Observation], tuple[Observation, Proof | None]],
    narrow: Observation,
    found: Comparison,
) -> tuple[WideRun, Comparison]:
    """Takes both sides in float64. Also returns the comparison to report, which is the new one if that has a fault."""
    if not narrow.dtypes - {"float64", "complex128", "bool", "int64", "int32"} and "float64" in narrow.dtypes:
        return WideRun("unclear"), found
    try:
        eager = side.plain()
        compiled, proof = run_candidate(eager)
    except Exception as error:
        return WideRun("failed", trouble(error)), found
    if not proof or proof.lacking or not proof.whole:
        return WideRun("failed", "it was not compiled"), found
    erase_small_differences(eager, compiled, narrow)
    if compiled.digest() == eager.digest():
        return WideRun("agrees"), found
    wide = Comparer(side, (eager, side.plain()), compiled, Precision()).run(len(eager.values))
    doubtful = {(output.call, output.path): output for output in found.outputs if doubt(output)}
    again = [output for output in wide.outputs if (output.call, output.path) in doubtful and output.differs]
    # Without replays, float64 has no bound either. It convicts only where compiled was the further off to begin with.
    suspects = {key for key, output in doubtful.items() if further_off(output)}
    if any(o.is_fault and (not o.bounds or o.bounds.replayed or (o.call, o.path) in suspects) for o in again):
        return WideRun("differs"), replace(wide, outputs=wide.outputs[: len(found.outputs)])
    # What vanishes in float64 is all rounding error there too, so no more can be asked than that it is within bounds.
    zeros = {key for key, output in doubtful.items() if output.bounds and output.bounds.vanishes}
    unclear = any(o.is_fault or (doubt(o) > Doubt.SLIGHT and (o.call, o.path) not in zeros) for o in again)
    return WideRun("unclear" if unclear else "agrees"), found
