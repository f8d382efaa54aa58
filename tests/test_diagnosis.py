"""explain, minimize, triage and export, on torch's own planted miscompile."""

import re
import signal
import subprocess

import pytest
from cases import CASES
from helpers import COMMAND, HEADER, NEW, OLD, ROOT, cells, cli, cli_json, python, wait_for, with_torch, write_bundle

pytestmark = pytest.mark.workers
RELU = "cpp.inject_relu_bug_TESTING_ONLY: accuracy"
PLANTED = """
torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
torch._inductor.config.epilogue_fusion = False
def program(x):
    x = x.cos() - 0.8
    x = torch.relu(x)
    return (x * 2).exp()
torch.compile(program)(torch.randn(20, 20))
"""
UNTRACEABLE = """
def unused(x):
    return x
def f(x):
    a = x.sin()
    b = a * 3
    if compiling():
        a = a + 1
    c = b - 1
    return a
"""


def test_triage_goes_from_a_script_to_a_cause_a_minimal_script_and_an_issue(tmp_path):
    (tmp_path / "bug.py").write_text(f"import torch._inductor.config\n{HEADER}{PLANTED}")
    cli("triage", "bug.py", "--torch", NEW, "--no-bisect", cwd=tmp_path, status=1)
    issue = (tmp_path / "results/bug/issue.md").read_text()
    assert "Stage: **inductor** (`eager` identical, `aot_eager` identical, `aot_eager_decomp_partition` " in issue
    assert "blames inductor / lowerings / relu" in issue
    assert "it needs cpp.inject_relu_bug_TESTING_ONLY=accuracy." in issue
    assert "first part at relu" in issue
    assert "`x = torch.relu(x)`" in issue
    assert "cpp_fused" in issue
    assert "Minimised from 5 operations to 1" in issue
    script = (tmp_path / "results/bug/repro.py").read_text()
    assert script in issue
    assert "cos" not in script
    assert "epilogue_fusion" not in script


@pytest.mark.parametrize(
    ("program", "operations", "most_runs", "shape"),
    [
        # One run names the step, and the next two try it at its smallest, with and without the settings.
        # Two more show that the original and the reduction both need inductor.
        ("x.sin().mul(2).sub(0.5).relu().tanh().add(1).exp()", 7, 6, [2, 2]),
        # Halves first. Only the last row is wrong, so the hoped-for smallest draft must not be taken.
        ("torch.cat([x * 0 + 2**30, x[:1]])" + ".neg().neg()" * 8 + ".relu()", 21, 24, [65, 2]),
    ],
)
def test_minimize_singles_out_the_faulty_operation(tmp_path, program, operations, most_runs, shape):
    write_bundle(
        tmp_path / "repros/bug", f"f = lambda x: {program}", f"settings: {{{RELU}}}\nexpected: {{verdict: diverges}}"
    )
    found = cli_json("minimize", "bug", "--torch", NEW, "--to", "small", cwd=tmp_path, status=0)
    assert (found["before"], found["after"]) == (operations, 1)
    assert ".relu()" in found["code"]
    assert int(re.search(r"in (\d+) runs, and confirmed", found["summary"])[1]) <= most_runs
    assert with_torch("print(list(torch.load('small/input.pt')[0].shape))", tmp_path).strip() == str(shape)


def test_a_failure_that_vanishes_under_tracing_is_explained_and_cut_as_source(tmp_path):
    bundle = write_bundle(
        tmp_path / "repros/odd",
        UNTRACEABLE.replace("if compiling():", "if torch.compiler.is_dynamo_compiling():"),
        "settings: {backend: eager}",
    )
    before = (bundle / "model.py").read_text()
    found = cli_json("explain", "odd", "--torch", NEW, cwd=tmp_path, status=0)
    assert (found["stage"], found["ops"]) == ("dynamo", [])
    code = cli_json("minimize", "odd", "--torch", NEW, "--to", "small", cwd=tmp_path, status=0)["code"]
    assert not [word for word in ("unused", "sin", "b =", "c =") if word in code]
    assert (bundle / "model.py").read_text() == before


def test_rounding_is_explained_too(tmp_path):
    write_bundle(tmp_path / "repros/codes", "f = lambda x: (x.exp() * 9).ceil()", "matrix: {dtypes: bf16}")
    found = cli_json("explain", "codes", "--torch", NEW, cwd=tmp_path, status=0)
    assert (found["verdict"], found["cured_by"]) == ("rounding", ["emulate_precision_casts=true"])
    assert found["ops"] == ["mul", "ceil"]
    assert (
        "neither diverges nor crashes"
        in cli("minimize", "codes", "--torch", NEW, "--to", "x", cwd=tmp_path, status=3).stderr
    )


def test_the_first_difference_is_not_taken_for_the_one_that_matters(tmp_path):
    """The `exp` differs first, but only the `mul` before `ceil` flips any code."""
    code = """
    def f(x):
        faint = x.sin().exp()
        return faint.float() + x.mul(9.3).ceil().float()
    """
    write_bundle(tmp_path / "repros/codes", code, "matrix: {dtypes: bf16}")
    found = cli_json("explain", "codes", "--torch", NEW, cwd=tmp_path, status=0)
    assert "starts at exp" in found["where"]
    assert "What decides the result is mul" in found["where"]


def test_the_kernel_shown_is_the_failing_calls_even_if_it_killed_the_process(tmp_path):
    kernels = {
        name: cli_json("explain", ROOT / "repros" / name, "--torch", OLD, cwd=tmp_path, status=0)["kernel"]
        for name in ("intmin_sigfpe", "dynamic_flip_second_shape")
    }
    assert "floor_divide" in kernels["intmin_sigfpe"]
    assert "int64_t ks0" in kernels["dynamic_flip_second_shape"]  # The first call's kernel has no dynamic size.


def test_the_kernel_shown_is_the_one_that_ran_even_if_an_earlier_call_compiled_it(tmp_path):
    """Adding 1, as the planted bug does, changes nothing at 2**30. So only the third call is wrong."""
    script = """
torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
@torch.compile
def program(x, rectify):
    return x.relu() if rectify else x.sin()
program(torch.full((8, 8), 2.0**30), True)
program(torch.randn(8, 8), False)
program(torch.randn(8, 8), True)
"""
    (tmp_path / "bug.py").write_text(f"import torch._inductor.config\n{HEADER}{script}")
    for release in (OLD, NEW):
        kernel = cli_json("explain", "bug.py", "--torch", release, cwd=tmp_path, status=0)["kernel"]
        assert kernel.startswith("cpp_fused_relu")


def test_a_call_that_cannot_be_compiled_is_not_given_an_earlier_calls_kernel(tmp_path):
    """The failure vanishes under tracing, so the kernel is sought in the whole program."""
    script = """
torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "compile_error"
@torch.compile
def program(x, rectify):
    return x.relu() if rectify and compiling() else x.sin()
program(torch.randn(8, 8), False)
program(torch.randn(8, 8), True)
"""
    (tmp_path / "bug.py").write_text(f"import torch._inductor.config\n{HEADER}{script}")
    found = cli_json("explain", "bug.py", "--torch", NEW, cwd=tmp_path, status=0)
    assert (found["ops"], found["kernel"]) == ([], None)


def test_ctrl_c_keeps_the_best_so_far(tmp_path):
    write_bundle(tmp_path / "repros/odd", UNTRACEABLE, "settings: {backend: eager}\nexpected: {verdict: diverges}")
    run = subprocess.Popen([*COMMAND, "minimize", "odd", "--torch", NEW, "--to", "small"], cwd=tmp_path)
    wait_for((tmp_path / "small/model.py").exists)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert cells("small", "--torch", NEW, "--no-script", cwd=tmp_path)["small"]["verdict"] == "diverges"


def test_an_export_falls_back_to_a_file_only_where_the_values_matter_and_works_as_a_test(tmp_path):
    """The fault needs one particular element, in a tensor too large to write out."""
    script = (
        "x = torch.randn(5000)\nx[77] = 12345.0\n"
        "torch.compile(lambda x: x + (x == 12345) * compiling(), backend='eager')(x)"
    )
    (tmp_path / "bug.py").write_text(HEADER + script)
    done = cli("export", "bug.py", "--torch", NEW, "--pytest", "-o", "test_bug.py", cwd=tmp_path, status=0)
    assert "needs the real values" in done.stdout
    plain = subprocess.run([python(), "test_bug.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (plain.returncode, plain.stdout.splitlines()[-1][:10]) == (1, "REPRODUCED")
    assert "same with fp64_ref" in plain.stdout
    assert "def test_bug():" in (tmp_path / "test_bug.py").read_text()
    (tmp_path / "test_bug_tensors.pt").unlink()
    assert subprocess.run([python(), "test_bug.py"], cwd=tmp_path, capture_output=True).returncode == 2


def test_the_export_of_a_death_is_verified_however_much_it_prints(tmp_path):
    code = """
    @torch.compiler.disable
    def die():
        os.write(2, b"stack\\n" * 5000)
        os.abort()
    def f(x):
        if compiling():
            die()
        return x + 1
    """
    write_bundle(tmp_path / "repros/dies", code, "settings: {backend: eager}\nexpected: {verdict: crashes}")
    assert "Verified" in cli("export", "dies", "--torch", NEW, "-o", "out.py", cwd=tmp_path, status=0).stdout


# Two of the faults that inductor can plant for its own tests.
TWO_BUGS = "settings: {cpp.inject_relu_bug_TESTING_ONLY: accuracy, cpp.inject_log1p_bug_TESTING_ONLY: accuracy}"


@pytest.mark.parametrize(("returned", "kept", "other"), [("b, a", "log1p", "relu"), ("a, b", "relu", "log1p")])
def test_a_reduction_stays_with_the_bug_that_was_reported(tmp_path, returned, kept, other):
    """The verdict names out[0]. Whichever of the two bugs comes first in the program, that one's must be kept."""
    code = f"def f(x):\n    a = x.sin().relu()\n    b = x.abs().log1p()\n    return {returned}"
    write_bundle(tmp_path / "repros/bugs", code, f"{TWO_BUGS}\nexpected: {{verdict: diverges}}")
    assert "1 more result also wrong" in cells("bugs", "--torch", NEW, "--no-script", cwd=tmp_path)["bugs"]["reason"]
    found = cli_json("minimize", "bugs", "--torch", NEW, "--to", "small", cwd=tmp_path, status=0)
    assert kept in found["code"]
    assert other not in found["code"]


def test_cutting_source_stays_with_the_bug_that_was_reported(tmp_path):
    code = """
    def f(x):
        a = x.sin()
        b = x.cos()
        if torch.compiler.is_dynamo_compiling():
            a = a + 111
            b = b + 222
        return b, a
    """
    write_bundle(tmp_path / "repros/bugs", code, "settings: {backend: eager}")
    found = cli_json("minimize", "bugs", "--torch", NEW, "--to", "small", cwd=tmp_path, status=0)
    assert "222" in found["code"]
    assert "111" not in found["code"]


@pytest.mark.parametrize("name", ["only_eager_raises", "leaves_grad_mode"])
def test_a_script_shows_a_lost_exception_and_a_changed_mode(tmp_path, name):
    write_bundle(tmp_path / "repros/bug", CASES[name][0], "settings: {backend: eager}\nexpected: {verdict: diverges}")
    assert "Verified" in cli("export", "bug", "--torch", NEW, "-o", "out.py", cwd=tmp_path, status=0).stdout
