"""Whole reports, so that any change of their words shows in a review.

`pytest --snapshot-update` writes them again.
"""

from dataclasses import replace

import pytest
from helpers import OLD, evidence, record, subject
from repromatrix.core.evidence import (
    Bounds,
    Death,
    Differences,
    Element,
    Evidence,
    Failure,
    Limitation,
    Output,
    Raised,
    Rewrite,
    Stage,
    Undecidable,
)
from repromatrix.core.judge import judge
from repromatrix.driver.reports.issue import render_issue
from repromatrix.driver.reports.summary import render_summary
from repromatrix.driver.reports.terminal import render_terminal
from repromatrix.driver.results.store import Store

FIGURES = Differences(100, 3, 0.5, 0.1, 1.0, 1.0, 0.01, (0, 0), (0, 0), 1e-7, 1e-7)
BOUNDS = Bounds(
    0, 0, 0.6, 0.1, None, None, Element([7], "1.0", "1.5", "1.0", 0.01), resolution=0.002
)
ROUNDED = Output(
    0,
    "out",
    "output",
    True,
    False,
    None,
    None,
    None,
    "float32[100]",
    bounds=BOUNDS,
    differences=FIGURES,
)
WRONG = replace(ROUNDED, bounds=replace(BOUNDS, unexplained=3))
ONE_RANK = Limitation("ranks", "The script was run as one rank.")
# By name: the evidence on the older release, and on the newer.
REPROS = {
    "passes": (evidence(ROUNDED), evidence(ROUNDED, limitations=[ONE_RANK])),
    "regression": (evidence(ROUNDED), evidence(WRONG)),
    "crash": (
        Evidence(Stage.COMPILED, Death(-11)),
        Evidence(
            Stage.COMPILED, Raised(Failure("AssertionError", "eager mode is required", "lower"))
        ),
    ),
    "kernel": (evidence(ROUNDED, rewrite=Rewrite()), evidence(WRONG, rewrite=Rewrite())),
    "undecided": (
        Evidence(Stage.COMPILED, Death(-9, killed_for="time", after=600)),
        Evidence(result=Undecidable("no answer")),
    ),
}


def judged(name, seen, **fields):
    found = judge(seen)
    given = {
        "reason": found.reason,
        "limitations": list(found.limitations),
        "severity": found.severity,
    }
    given["settings"] = {"candidate": "hand_written"} if seen.rewrite else {}
    return record(found.verdict, repro=name, evidence=seen, **given, **fields)


def result_of(name):
    older, newer = REPROS[name]
    return subject(name), [judged(name, older, torch=OLD), judged(name, newer)]


@pytest.mark.parametrize("name", REPROS)
def test_the_issue(name, tmp_path, snapshot):
    assert render_issue(*result_of(name), Store(tmp_path), tmp_path) == snapshot


def test_the_summary(tmp_path, snapshot):
    assert render_summary(list(map(result_of, REPROS)), tmp_path) == snapshot


def test_the_terminal(snapshot):
    assert "\n".join(render_terminal(list(map(result_of, REPROS)), verbose=True)) == snapshot
