"""Verdicts that need a real compile or a whole worker. test_numerics.py has the rest."""

import pytest
from cases import CASES, IN_WORKERS
from helpers import NEW, cells, write_bundle

pytestmark = pytest.mark.workers


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    for name in IN_WORKERS:
        code, meta, verdict, _ = CASES[name]
        write_bundle(folder / "repros" / name, code, f"{meta}expected: {{verdict: {verdict}}}")
    return cells("--torch", NEW, "--device", "cpu", "--no-script", cwd=folder)


@pytest.mark.parametrize("name", IN_WORKERS)
def test_verdict(judged, name):
    cell, (_, _, verdict, words) = judged[name], CASES[name]
    assert cell["verdict"] == verdict, cell["reason"]
    assert words in cell["reason"]
    assert not cell["evidence"].get("problems")


def test_only_random_programs_get_fallback_random(judged):
    assert [
        judged[name]["evidence"]["fallback_random"] for name in ("own_generator", "inductor")
    ] == [True, False]


def test_every_result_says_what_it_ran_on(judged):
    cell = judged["inductor"]
    assert cell["torch_build"].startswith(NEW)
    assert cell["environment"]["numpy"]
    assert cell["machine"]["cpu"]
    assert cell["machine"]["compiler"]
    assert cell["evidence"]["compilation"]["kernels"] > 0
