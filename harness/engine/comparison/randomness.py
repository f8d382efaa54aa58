"""What a random program needs beyond the comparison, which it has with eager's random numbers."""

from __future__ import annotations

from dataclasses import replace

from ...core.evidence import Comparison, Evidence, GeneratorTest, Output, Stage
from ...core.failures import trouble
from ..numerics.observe import Observation, unsteady_keys
from ..sides.candidate import Candidate
from ..sides.case import C, Case
from .draw_order import follow_from_another_order
from .exceptions import examine_candidates_exception
from .generator import compare_generators
from .request import Request
from .sides import run_candidate


def with_random_numbers(
    evidence: Evidence, case: C, candidate: Candidate[C], compiled: Observation, request: Request
) -> Evidence:
    compared = evidence.compared
    assert compared
    faults = compared.faults
    must_draw_as_eager = candidate.must_draw_as_eager and not case.first.draws_from_numpy
    if faults and (must_draw_as_eager or not follow_from_other_draws(faults, case, compiled)):
        return evidence
    if faults:
        untested = GeneratorTest(0, None, other_draws=True)
        evidence = replace(evidence, result=replace(compared, generator=untested))
    if not request.tests_generator:
        return evidence
    with candidate.own_generator() as own:
        return evidence if own is None else with_own_generator(evidence, case, own, request)


def follow_from_other_draws(faults: list[Output], case: Case, compiled: Observation) -> bool:
    return follow_from_other_numbers(faults, case, compiled) or follow_from_another_order(
        faults, case, compiled
    )


def follow_from_other_numbers(faults: list[Output], case: Case, compiled: Observation) -> bool:
    """Whether compiled drew more or fewer numbers than eager, and only random results differ.

    Where the outputs agree, forward drew the same ones, and a wrong gradient or state is a fault.
    """
    first = min(fault.call for fault in faults)
    is_in_forward = any(fault.role == "output" and fault.call == first for fault in faults)
    if not is_in_forward or case.first.streams[first] == compiled.streams[first]:
        return False
    random = unsteady_keys(case.sample(0), case.sample(1))
    return all(fault.kind == "values" and (fault.call, fault.path) in random for fault in faults)


def with_own_generator(
    evidence: Evidence, case: C, own: Candidate[C], request: Request
) -> Evidence:
    """Users compile without fallback_random, so what fails here fails for them."""
    compared = evidence.compared
    assert compared
    without_fallback = replace(compared.eager, fallback_random=False)
    free_case = case.running_freely()
    request.enter(Stage.COMPILED)
    own.prepare(free_case)
    if error := run_candidate(free_case, own).error:
        failed = examine_candidates_exception(case, own, error, request)
        return (
            replace(failed, result=replace(failed.raised, eager=without_fallback))
            if failed.raised
            else failed
        )
    request.enter(Stage.JUDGE)
    test, faults = test_generator(case, own)
    if faults:
        compared = replace(
            compared, comparison=Comparison.of_faults(faults), eager=without_fallback
        )
    else:
        test = replace(test, other_draws=bool(compared.faults))
    return replace(evidence, result=replace(compared, generator=test))


def test_generator(case: C, own: Candidate[C]) -> tuple[GeneratorTest, list[Output]]:
    try:
        test, faults = compare_generators(
            case.sampler(), own.sampler(case), has_autocast=bool(case.autocasts())
        )
    except Exception as error:  # A program may refuse some draws, or to be called again.
        return GeneratorTest(0, None, trouble(error)), []
    proof = own.evidence(None).proof
    if not faults and proof and not proof.whole:
        return GeneratorTest(0, None, proof.caveat), []
    return test, faults
