"""The finding on two whole runs, from made-up evidence, and their page in a real browser."""

from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from repromatrix.core.evidence import Ending
from repromatrix.core.judge.whole_runs import judge_runs
from repromatrix.core.whole_runs import (
    FreeRun,
    InStep,
    ModuleDifference,
    Origin,
    RunDifference,
    RunEvent,
    RunsEvidence,
)
from repromatrix.driver.reports.runs_page import render_runs_page
from test_page import BROWSER, QUIET

ROUNDED = InStep(steps=3, compared=30, rounded=2, is_complete=True)
BAND = [1e-7, 2e-7, 4e-7]


def run(name, *losses):
    events = []
    for loss in losses:
        events.append(RunEvent("backward", repr(loss), 0.1, loss, roundoff=6e-8, devices=["cpu"]))
        events.append(RunEvent("update", repr(loss), 0.1, devices=["cpu"]))
    return FreeRun(name, events, Ending(0))


def finding(*losses, in_step=ROUNDED, **more):
    evidence = RunsEvidence(run("A", 1.0, 0.5, 0.25), run("B", *losses), BAND, in_step, **more)
    return judge_runs(evidence).finding


def test_only_the_first_loss_that_differs_is_held_to_the_band():
    assert finding(1.0, 0.5000001, 0.4) == "rounding"
    assert finding(1.0, 0.501, 0.25) == "inconclusive"
    assert finding(1.0, None, None) == "inconclusive"


def test_runs_that_differ_for_no_reason_that_was_seen_do_not_pass():
    assert finding(1.0, 0.5000001, 0.25, in_step=replace(ROUNDED, rounded=0)) == "inconclusive"


def test_equal_runs_do_not_pass_unless_they_were_followed_to_their_end():
    assert finding(1.0, 0.5, 0.25, in_step=replace(ROUNDED, rounded=0)) == "identical"
    assert finding(1.0, 0.5, 0.25, in_step=replace(ROUNDED, is_complete=False)) == "inconclusive"


@pytest.mark.parametrize(
    ("kind", "repeats", "expected"),
    [
        ("values", True, "changed"),
        ("values", False, "inconclusive"),
        ("undecided", True, "inconclusive"),
    ],
)
def test_a_difference_in_step_is_a_change_only_if_it_is_certain(kind, repeats, expected):
    difference = RunDifference(kind, 1, "forward", Origin(), "the result", "")
    in_step = replace(ROUNDED, differences=[difference])
    assert finding(1.0, 0.5000001, 0.25, in_step=in_step, repeats=repeats) == expected


def test_a_run_leaves_out_a_device_only_if_it_has_steps():
    assert run("A", 1.0).leaves_out("cuda")
    assert not run("A", 1.0).leaves_out("cpu")
    assert not run("A").leaves_out("cuda")


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH")
def test_the_page_shows_where_the_runs_part_and_keeps_text_text(tmp_path):
    attack = "<img src=x onerror=alert(1)>"
    modules = [
        ModuleDifference("embedding", "forward", 1e-7, 1e-6, is_fault=False),
        ModuleDifference(attack, "backward", 0.01, 1e-6, is_fault=True),
    ]
    runs = run("A", 1.0, 0.5, 0.25), run("B", 1.0, 1e9, None)
    evidence = RunsEvidence(*runs, BAND, replace(ROUNDED, modules=modules))
    sides = [{"name": "A"}, {"name": attack}]
    summary = {"repro": attack, "finding": "changed", "reason": f"`{attack}`", "sides": sides}
    (tmp_path / "runs.html").write_text(render_runs_page(summary, evidence, str, tmp_path))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page()
        page.goto((tmp_path / "runs.html").as_uri())
        assert page.locator("img").count() == 0
        assert page.inner_text("#reason code") == attack
        assert page.locator(".chart polyline").count() == 3

        def is_beyond_its_bar(row):
            dot, bar = (row.locator(part).bounding_box() for part in ("circle", "rect"))
            return dot["x"] > bar["x"] + bar["width"]

        rows = page.locator("#modules tr:has(td)").all()
        assert list(map(is_beyond_its_bar, rows)) == [False, True]
