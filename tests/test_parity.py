"""A verdict does not depend on how it was asked for.

test_numerics.py and test_verdicts.py send the same programs through bundles, and expect the same
verdicts.
"""

import contextlib
import importlib.util
import json
import sys
from dataclasses import replace

import pytest
import repromatrix
from cases import CASES
from helpers import NEW, SAMPLE, YOUNG_OBJECTS, run_python, write_bundle
from parity import NAMES, write_program
from repromatrix.core.verdict import WORST_FIRST
from repromatrix.driver.planning.planner import Options, open_planner
from repromatrix.driver.running.cell_jobs import RunOptions
from repromatrix.driver.running.with_script import measure_with_script

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]
SUITE = """
import gc, importlib, os, pytest
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
gc.set_threshold({young_objects})
import torch, torch._inductor.compile_fx
from repromatrix.engine.torch_private import shortcuts
shortcuts.skip_guard_timing()
gc.freeze()
@pytest.mark.parametrize("name", {names})
def test(name):
    torch.compiler.reset()
    importlib.import_module(f"program_{{name}}").call_compiled()
"""
CONFTEST = """
import json
found = {}
def pytest_runtest_logreport(report):
    if hasattr(report, "repromatrix"):
        found[report.nodeid.partition("[")[2][:-1]] = report.repromatrix
def pytest_sessionfinish():
    with open("found.json", "w") as file:
        json.dump(found, file)
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name in NAMES:
        bundle = write_bundle(folder / "bundles" / name, *CASES[name][:2])
        write_program(bundle, folder / f"program_{name}.py")
    return folder


@pytest.fixture
def program(torch, programs, name, monkeypatch):
    torch.compiler.reset()
    spec = importlib.util.spec_from_file_location(
        f"program_{name}", programs / f"program_{name}.py"
    )
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", NAMES)
class TestLibrary:
    def test_check(self, program, name):
        model, x = program.prepared()
        with program.modes():
            result = repromatrix.check(model, (x,), backward=program.BACKWARD, **program.OPTIONS)
        assert result.verdict == CASES[name][2], result.reason

    def test_watch(self, program, name):
        with repromatrix.watch() as seen, contextlib.suppress(Exception):
            program.call_compiled()
        (result,) = seen.results
        assert result.verdict == CASES[name][2], result.reason


@pytest.mark.parametrize("name", NAMES)
class TestScript:
    @pytest.fixture(scope="class")
    @staticmethod
    def planner(programs):
        options = Options(results=programs / "results", torch=[NEW], device=["cpu"])
        with contextlib.chdir(programs), open_planner(options, RunOptions()) as planner:
            yield planner

    def test_as_written(self, programs, planner, name):
        """Nothing is recorded, so the verdict is the script's own."""
        path = programs / f"program_{name}.py"
        cell = planner.plan([str(SAMPLE)]).cells[0]
        cell = replace(cell, bundle=planner.source(path, path.name).unrecorded())
        record, _ = measure_with_script(planner.runner.measurer, cell, planner.runner.stored)
        assert record.verdict == CASES[name][2], record.reason


@pytest.mark.parametrize("name", NAMES)
class TestPlugin:
    @pytest.fixture(scope="class")
    @staticmethod
    def found(torch, programs):
        (programs / "test_suite.py").write_text(
            SUITE.format(names=NAMES, young_objects=YOUNG_OBJECTS)
        )
        (programs / "conftest.py").write_text(CONFTEST)
        run_python(torch, programs, "-m", "pytest", "--repromatrix", "--tb=no", "test_suite.py")
        return json.loads((programs / "found.json").read_text())

    def test_plugin(self, found, name):
        assert min(found[name]["verdicts"], key=WORST_FIRST.index) == CASES[name][2], found[name]
