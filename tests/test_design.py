"""Only `judge` makes a verdict, and only `examine` runs two sides. pyproject.toml has import contracts for it too."""

import ast

from helpers import ROOT

SOURCE = ROOT / "harness"


def files_that_call(is_wanted):
    return {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and is_wanted(node)
    }


def calls_of(name):
    return files_that_call(lambda call: ast.unparse(call.func).rpartition(".")[2] == name)


def packages(files):
    return {file.rpartition("/")[0] for file in files}


def test_only_the_judge_makes_a_judgement():
    assert packages(calls_of("Judgement")) == {"core/judge"}


def test_results_and_records_are_made_in_one_place_each_from_a_judgement():
    assert calls_of("Result") == {"api/result.py"}
    assert calls_of("Record") == {"hosts/execution/runner.py"}


def test_no_verdict_is_written_into_anything_afterwards():
    def sets_literal_verdict(call):
        return any(word.arg == "verdict" and isinstance(word.value, ast.Constant) for word in call.keywords)

    assert files_that_call(sets_literal_verdict) == set()


def test_only_the_comparison_compares_two_sides():
    assert packages(calls_of("CompareOptions")) == {"comparison"}
    assert packages(calls_of("ReplayCheck") | calls_of("check_last_digits")) == {"numerics"}
    assert packages(files_that_call(lambda call: ast.unparse(call.func) == "candidate.run")) == {"comparison"}
