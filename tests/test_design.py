"""Only `judge` makes a verdict, and only `examine` runs two sides. pyproject.toml has import
contracts for it too.
"""

import ast
import collections
import functools
import subprocess
import sys

from helpers import ROOT

SOURCE = ROOT / "harness"


@functools.cache
def all_calls():
    return [
        (path.relative_to(SOURCE).as_posix(), node)
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    ]


def files_that_call(is_wanted):
    return {file for file, call in all_calls() if is_wanted(call)}


def calls_of(name):
    return files_that_call(
        lambda call: name in (getattr(call.func, "id", None), getattr(call.func, "attr", None))
    )


def packages(files):
    return {file.rpartition("/")[0] for file in files}


def test_only_the_judge_makes_a_judgement():
    assert packages(calls_of("Judgement") | calls_of("RunsJudgement")) == {"core/judge"}


def test_results_and_records_are_made_in_one_place_each_from_a_judgement():
    assert calls_of("Result") == {"api/result.py"}
    assert calls_of("Record") == {"driver/running/measuring.py"}


def test_no_verdict_is_written_into_anything_afterwards():
    def sets_literal_verdict(call):
        return any(
            word.arg == "verdict" and isinstance(word.value, ast.Constant) for word in call.keywords
        )

    assert files_that_call(sets_literal_verdict) == set()


def test_only_the_comparison_compares_two_sides():
    def runs_candidate(call):
        return getattr(call.func, "attr", None) == "run" and ast.unparse(call.func.value).endswith(
            "candidate"
        )

    assert packages(calls_of("CompareOptions")) == {"engine/comparison"}
    assert packages(calls_of("ReplayCheck") | calls_of("check_last_digits")) == {"engine/numerics"}
    assert packages(files_that_call(runs_candidate)) == {"engine/comparison"}


def test_a_scripts_process_leaves_the_import_of_torch_to_the_script():
    code = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_path(sys.argv[1])['load']('engine.worker.script')"
    )
    boot = SOURCE / "engine/worker/boot.py"
    assert subprocess.run([sys.executable, "-c", code, boot]).returncode == 0


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in SOURCE.rglob("*.py"))
    names = collections.Counter(
        node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, times in names.items() if times > 1] == []
