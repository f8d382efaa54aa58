"""The judge is a pure function, so each of its branches is tested on evidence made by hand."""

import json
import signal
from dataclasses import replace

import pytest
from helpers import compared, evidence
from hypothesis import given
from hypothesis import strategies as st
from repromatrix.core import protocol
from repromatrix.core.evidence import (
    Aggregate,
    Bounds,
    Compared,
    Death,
    Differences,
    Element,
    Ending,
    Evidence,
    Failure,
    Mismatch,
    Output,
    Problems,
    Proof,
    Raised,
    Refused,
    Rewrite,
    ScriptRun,
    SelfCheck,
    Skipped,
    Stage,
    Undecidable,
    WideRun,
)
from repromatrix.core.failure_key import FailureKey
from repromatrix.core.jobs import Inspect, Inspection, ProgramSpec
from repromatrix.core.judge import Cause, judge
from repromatrix.core.serial import from_json, to_json
from repromatrix.core.verdict import CLEAN

FIGURES = Differences(100, 3, 0.5, 0.1, 1.0, 1.0, 0.01, (0, 0), (0, 0), 1e-7, 1e-7)
BOUNDS = Bounds(0, 0, 0.6, 0.1, None, None, Element([7], "1.0", "1.5", "1.0", 0.01))
EQUAL = Output(
    0, "out", "output", False, False, None, None, None, differences=replace(FIGURES, differing=0)
)
ROUNDED = replace(EQUAL, differs=True, bounds=BOUNDS, differences=FIGURES)
WRONG = replace(ROUNDED, bounds=replace(BOUNDS, unexplained=3))
SCALED = replace(
    ROUNDED, role="gradient", bounds=replace(BOUNDS, aggregate=Aggregate("scale", 0.02, 0.001))
)
RESHAPED = replace(EQUAL, differs=True, mismatch=Mismatch("shape", "[2]", "[3]"), differences=None)
OPEN = replace(ROUNDED, only_open=True, bounds=replace(BOUNDS, open=3))
NO_GRAPH = Proof(lacking="no graph")
AGREES, WORSE = WideRun("agrees"), replace(FIGURES, compiled_error=1e-3)


def blunt(resolution, **more):
    return replace(ROUNDED, bounds=replace(BOUNDS, resolution=resolution, **more))


def died(stage, status, log="", **more):
    return Evidence(stage, Death(status, log, **more))


def raised(stage, message="no", kind="RuntimeError", undefined=None, **more):
    return evidence(
        stage=stage, result=Raised(Failure(kind, message), undefined_failure=undefined), **more
    )


def with_comparison(*outputs, **changes):
    return evidence(comparison=replace(evidence(*outputs).comparison, **changes))


@pytest.mark.parametrize(
    ("seen", "verdict", "words"),
    [
        (evidence(EQUAL), "identical", "The result is bitwise equal"),
        (evidence(ROUNDED, EQUAL), "rounding", "differs by at most 0.5, in 3 of 100 elements"),
        (evidence(WRONG), "diverges", "At index [7], the compiled result is 1.5 and eager's is 1."),
        (evidence(WRONG, SCALED, ROUNDED), "diverges", "One more result is wrong"),
        (evidence(SCALED), "diverges", "As a whole, the compiled result is off in scale by 0.02"),
        (evidence(RESHAPED), "diverges", "has shape [3] and eager's has shape [2]"),
        (
            Evidence(script=ScriptRun(Ending(1), compiled=1, unwatched=Ending(0))),
            "inconclusive",
            "While repromatrix observes it",
        ),
        (evidence(OPEN), "unstable", "differs between two runs in eager"),
        (evidence(OPEN, ROUNDED), "unstable", "The other differences are rounding"),
        (evidence(blunt(0.04)), "rounding", "differs by at most"),
        (evidence(ROUNDED, blunt(0.06)), "inconclusive", "a bug of 6% could hide"),
        (
            evidence(blunt(0.06), wide=WideRun("failed", "no kernel")),
            "inconclusive",
            "float64 (no kernel)",
        ),
        (evidence(blunt(0.06), wide=AGREES), "rounding", "That says nothing about"),
        (evidence(blunt(0.6), wide=AGREES), "inconclusive", "kernels may not be"),
        (evidence(WRONG, blunt(0.6)), "diverges", "beyond rounding"),
        (evidence(WRONG, wide=WideRun("differs")), "diverges", "from a run in float64"),
        (evidence(blunt(1e-6, replayed=False)), "inconclusive", "could not be measured"),
        (evidence(blunt(1e-6, replayed=False), wide=AGREES), "rounding", "could not be measured"),
        (
            evidence(
                replace(blunt(0.01, replayed=False, suspect=True), differences=WORSE), wide=AGREES
            ),
            "inconclusive",
            "take out the part",
        ),
        (
            evidence(replace(EQUAL, differs=True, uncompared=True, note="its shape varies")),
            "inconclusive",
            "shape varies",
        ),
        (
            evidence(EQUAL, failed_checks=[SelfCheck("caches", False, "stale")]),
            "inconclusive",
            "caches check",
        ),
        (
            evidence(WRONG, failed_checks=[SelfCheck("caches", False, "stale")]),
            "diverges",
            "beyond rounding",
        ),
        (
            raised(Stage.COMPILED, undefined="inv: singular"),
            "unstable",
            "undefined (inv: singular)",
        ),
        (evidence(WRONG, OPEN), "diverges", "beyond rounding"),
        (
            with_comparison(EQUAL, unobserved=["out[1] (lock)"]),
            "unstable",
            "could not be compared: out[1] (lock)",
        ),
        (
            with_comparison(ROUNDED, problems=Problems(reference="bits")),
            "rounding",
            "could not be run in float64 (bits)",
        ),
        (evidence(), "broken", "nothing that can be compared"),
        (evidence(EQUAL, proof=NO_GRAPH), "uncompiled", "No graph."),
        (evidence(WRONG, proof=NO_GRAPH), "diverges", "beyond rounding"),
        (evidence(WRONG, proof=Proof(False, "no graph")), "uncompiled", "No graph."),
        (evidence(EQUAL, proof=Proof(False)), "uncompiled", "never ran"),
        (
            evidence(EQUAL, proof=Proof(caveat="2 frames fell back")),
            "identical",
            " 2 frames fell back.",
        ),
        (evidence(EQUAL, proof=None), "error", "without comparing"),
        (Evidence(), "error", "without comparing"),
        (Evidence(result=Skipped("no flag")), "skipped", "No flag."),
        (Evidence(result=Refused("no build()")), "broken", "No build()."),
        (
            raised(Stage.COMPILED),
            "crashes",
            "Eager runs, but the compiled program raises RuntimeError: no",
        ),
        (raised(Stage.COMPILED, "C++ failed\nk.cpp: error: oops"), "crashes", "C++ failed: oops"),
        (raised(Stage.COMPILED, toolchain_broken=True), "error", "even a trivial kernel"),
        (
            raised(Stage.COMPILED, "CUDA out of memory"),
            "error",
            "out of memory in the compiled run",
        ),
        (raised(Stage.COMPILED, "No space left on device"), "error", "The disk is full"),
        (raised(Stage.EAGER), "broken", "fails in eager"),
        (raised(Stage.LOAD), "broken", "fails while the bundle was being loaded"),
        (raised(Stage.LOAD, kind="ModuleNotFoundError"), "error", "`requirements`"),
        (raised(Stage.EAGER, "not implemented for 'Half'"), "broken", "fails in eager"),
        (raised(Stage.JUDGE), "error", "repromatrix failed while the results"),
        (died(Stage.COMPILED, -signal.SIGSEGV), "crashes", "was killed by SIGSEGV"),
        (died(Stage.COMPILED, 0), "crashes", "exited with status 0"),
        (died(Stage.EAGER, -signal.SIGSEGV), "broken", "in eager"),
        (died(Stage.JUDGE, -signal.SIGSEGV), "error", "while the results"),
        (died(Stage.COMPILED, -signal.SIGKILL), "error", "from outside"),
        (
            died(Stage.COMPILED, -signal.SIGKILL, killed_for="time", after=12.2),
            "timeout",
            "after 12 s",
        ),
        (died(Stage.COMPILED, -signal.SIGKILL, killed_for="memory"), "error", "--memory"),
        (died(Stage.COMPILED, -signal.SIGABRT, "std::bad_alloc"), "error", "ran out of memory"),
        (died(Stage.COMPILED, 1, "Too many open files"), "error", "ran out of processes or files"),
        (died(Stage.COMPILED, None, trouble="no torch"), "error", "No torch."),
    ],
)
def test_verdict(seen, verdict, words):
    found = judge(seen)
    assert (found.verdict, words in found.reason) == (verdict, True), found.reason
    assert from_json(Evidence, json.loads(json.dumps(to_json(seen)))) == seen


def test_only_a_cast_excuses_a_missing_dtype_and_only_in_eager():
    verdicts = [
        judge(raised(stage, "not implemented for 'Half'"), True).verdict
        for stage in (Stage.EAGER, Stage.COMPILED)
    ]
    assert verdicts == ["skipped", "crashes"]


def test_each_kind_of_failure_has_a_key_of_its_own():
    failures = [
        *map(evidence, (WRONG, SCALED, RESHAPED)),
        raised(Stage.COMPILED),
        died(Stage.COMPILED, 3),
    ]
    keys = [FailureKey.of(judge(failure).verdict, failure) for failure in failures]
    assert [key.in_words() for key in keys] == [
        *("diverges (values)", "diverges (values in a gradient)", "diverges (shape)"),
        *("crashes (raises RuntimeError)", "crashes (exited with status 3)"),
    ]


def test_the_sides_of_a_hand_written_candidate_are_named_and_quoted_text_stays_as_it_is():
    fault = Output.of_mismatch(
        0, "out", "output", Mismatch("value", "the eager beaver", "when compiled")
    )
    reason = judge(evidence(fault, rewrite=Rewrite())).reason
    assert (
        reason == "The candidate's result is when compiled and the reference's is the eager beaver."
    )


def test_a_damaged_cache_is_a_cause_that_the_runner_can_act_on():
    assert judge(raised(Stage.COMPILED, "k.so: file too short")).cause is Cause.DAMAGED_CACHE


@given(
    st.one_of(map(st.from_type, (Death, Skipped, Refused, Undecidable)))
    | st.builds(Raised, st.from_type(Failure))
    | st.just(compared(EQUAL)),
    st.from_type(Proof) | st.none(),
    st.sampled_from(Stage),
)
def test_nothing_passes_that_died_raised_or_is_not_proven_to_have_run(result, proof, stage):
    found = judge(Evidence(stage, result, proof=proof))
    is_proven = proof is not None and proof.engaged and not proof.lacking
    assert (found.verdict in CLEAN) == (isinstance(result, Compared) and is_proven)


@pytest.mark.parametrize(
    "stored", [{"outputs": [{}]}, {"stage": "lunch"}, {"failure": "x"}, {"peak_memory": "1"}, []]
)
def test_evidence_of_the_wrong_shape_is_refused(stored):
    with pytest.raises(ValueError, match="not a valid"):
        from_json(Evidence, stored)


def test_jobs_and_answers_travel_typed_and_another_protocol_is_refused(tmp_path):
    job, context = (
        Inspect(ProgramSpec("here", settings={"a": [1]}, train=None)),
        protocol.Context(str(tmp_path)),
    )
    protocol.write_job(job, context)
    protocol.write_reply(tmp_path, protocol.Reply(Inspection(True, 2)))
    assert protocol.read_job(tmp_path) == (job, context)
    assert protocol.read_reply(tmp_path, job).answer == Inspection(True, 2)
    for name, read in (
        ("job", protocol.read_job),
        ("result", lambda folder: protocol.read_reply(folder, job)),
    ):
        (tmp_path / f"{name}.json").write_text('{"protocol": 1}')
        with pytest.raises(ValueError, match="protocol 1"):
            read(tmp_path)
