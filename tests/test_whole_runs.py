"""`diff A B script.py`, on real releases. `LATER` in a script stands for a change within torch."""

import difflib
import textwrap
from pathlib import Path

import pytest
from helpers import NEW, OLD, OLDEST, cli, cli_json, plain_python, python, write_bundle

pytestmark = pytest.mark.workers
HEADER = """import os, time
import torch
import torch.nn.functional as F
from torch import nn
LATER = torch.__version__ >= "2.16"
torch.manual_seed(0)
"""
TRAINING = """
class Middle(nn.Module):
    def forward(self, x):
        return {middle}
model = nn.Sequential(nn.Linear(16, 32), Middle(), nn.Linear(32, 1))
{setup}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps={eps})
for step in range({steps}):
    x = {data}
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
{ending}
"""
USUAL = {
    "middle": "F.silu(x)",
    "setup": "",
    "eps": "1e-8",
    "steps": 4,
    "data": "torch.randn(8, 16)",
    "ending": "",
}
GENERATING = """
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
class Tied(nn.Module):
    def forward(self, scores):
        return {scores}
model.append(Tied())
tokens = torch.tensor([[3, 4]])
with torch.no_grad():
    for step in range(5):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
"""


def training(**parts):
    return TRAINING.format(**{**USUAL, **parts})


def compared(folder, script, *arguments, status, sides=(OLD, NEW)):
    (folder / "train.py").write_text(HEADER + textwrap.dedent(script))
    (run,) = cli_json("diff", *sides, "train.py", *arguments, cwd=folder, status=status)["runs"]
    return run


def place(run):
    return tuple(run[key] for key in ("finding", "step", "phase", "module", "operator"))


def write_patch(folder, file, old, new):
    source = next(Path(python()).parents[1].glob(f"lib/*/site-packages/{file}")).read_text()
    assert old in source
    sides = (text.splitlines(keepends=True) for text in (source, source.replace(old, new)))
    lines = difflib.unified_diff(*sides, f"a/{file}", f"b/{file}")
    (folder / "change.diff").write_text("".join(lines))


def test_one_release_is_identical_to_itself(tmp_path):
    run = compared(tmp_path, training(), sides=(NEW, NEW), status=0)
    assert place(run) == ("identical", None, None, None, None)
    assert len(run["sides"][0]["losses"]) == 4


def test_another_order_of_operations_is_rounding_however_training_carries_it_on(tmp_path):
    script = training(middle="x * x.sigmoid() if LATER else x / (1 + (-x).exp())", steps=60)
    run = compared(tmp_path, script, status=0)
    assert run["finding"] == "rounding"
    assert run["sides"][0]["losses"] != run["sides"][1]["losses"]


CHANGES = {
    "weights": (
        {"setup": "nn.init.constant_(model[2].bias, 1.001 if LATER else 1.0)"},
        (0, "initial state", "2", "constant"),
    ),
    "data": (
        {"data": "torch.randn(8, 16) * (1.001 if LATER and step == 2 else 1.0)"},
        (2, "data", None, "mul"),
    ),
    "result": (
        {"middle": "F.leaky_relu(x, 0.2002 if LATER and step == 3 else 0.2)"},
        (3, "forward", "1", "leaky_relu"),
    ),
    "one element": (
        {"middle": "x.index_fill(1, torch.tensor([0]), 0.0) + torch.eye(8, 32)[:1] * 0.01 * LATER"},
        (0, "forward", "1", "mul"),
    ),
    "gradient": (
        {"middle": "x + (x - x.detach()) * (0.001 if LATER else 0.0)"},
        (0, "backward", "1", "mul"),
    ),
    "setting": ({"eps": "1e-7 if LATER else 1e-8"}, (0, "optimizer", None, "AdamW.step")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_small_change_is_named_by_step_phase_module_and_operator(tmp_path, name):
    parts, expected = CHANGES[name]
    run = compared(tmp_path, training(**parts), status=1)
    assert place(run) == ("changed", *expected)
    assert run["line"].startswith("train.py:")


def test_other_random_numbers_are_named_and_the_comparison_goes_on(tmp_path):
    setup = "torch.manual_seed(int(LATER)); nn.init.normal_(model[0].weight); torch.manual_seed(0)"
    run = compared(tmp_path, training(setup=setup), status=1)
    assert place(run) == ("changed", 0, "initial state", "0", "normal")
    assert "With the same random numbers, the runs agree within rounding" in run["reason"]

    middle = "x * (1.01 if LATER and step else 1.0)"
    run = compared(tmp_path, training(setup=setup, middle=middle), status=1)
    assert place(run) == ("changed", 1, "forward", "1", "mul")
    assert "other random numbers" in run["reason"]


def test_a_changed_operator_ends_as_a_script_that_bisect_takes(tmp_path):
    setup = "nn.init.zeros_(model[0].weight); nn.init.zeros_(model[0].bias)"
    run = compared(tmp_path, training(middle="x.clamp(min=0)", setup=setup), status=1)
    assert place(run) == ("changed", 0, "backward", "1", "clamp")
    script = tmp_path / run["script"]
    assert len(script.read_text().splitlines()) <= 15
    assert "AssertionError" in plain_python(script, cwd=tmp_path).stderr
    assert plain_python(script, cwd=tmp_path, release=OLD).returncode == 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "repromatrix.driver.releases.bisect.releases_between", lambda indexes, *ends: list(ends)
        )
        found = cli_json("bisect", script, "--from", OLD, "--to", NEW, cwd=tmp_path, status=0)
    (boundary,) = found["boundaries"]
    assert (boundary["change"], boundary["after"]) == ("regressed", NEW)
    assert "fails its assertion" in boundary["sentence"]


def test_a_patch_is_laid_over_the_second_release(tmp_path):
    write_patch(
        tmp_path, "torch/optim/adam.py", "lr / bias_correction1", "1.001 * lr / bias_correction1"
    )
    run = compared(tmp_path, training(), "--patch", "change.diff", sides=(NEW, NEW), status=1)
    assert place(run) == ("changed", 0, "optimizer", "0", "AdamW.step")
    assert "torch.optim.AdamW([x0], lr=0.01)" in (tmp_path / run["script"]).read_text()


UNDECIDED = {
    "clock": (
        training(data="torch.randn(8, 16) + time.time_ns() % 9973"),
        "does not repeat itself",
    ),
    "timing": (training(ending="torch.tensor([time.time_ns() % 9973.0]).sum()"), "does not repeat"),
    "in a thread": (
        training(
            ending="from threading import Thread\n"
            "(thread := Thread(target=lambda: model(x).sum().backward())).start(); thread.join()"
        ),
        "trains in another process or thread",
    ),
    "no step": ("print(torch.ones(2) + LATER)", "No step was found"),
    "fails on both": (training(ending="raise KeyError"), "neither run gets to its end"),
    "fails when observed": (
        training(setup="assert not torch._C._len_torch_dispatch_stack()"),
        "while it is observed",
    ),
}


@pytest.mark.parametrize("name", UNDECIDED)
def test_what_cannot_be_compared_is_no_pass_and_no_change(tmp_path, name):
    script, reason = UNDECIDED[name]
    run = compared(tmp_path, script, status=3)
    assert run["finding"] == "inconclusive"
    assert reason in run["reason"]


def test_a_run_that_is_too_long_is_no_pass(tmp_path):
    run = compared(tmp_path, training(ending="time.sleep(60)"), "--timeout", "2", status=3)
    assert "the time ran out after 4 steps" in run["reason"]


def test_a_script_that_fails_on_one_side_has_changed(tmp_path):
    run = compared(tmp_path, training(ending="assert not LATER"), status=1)
    assert f"With torch {NEW}, the script ends on line 20 with AssertionError" in run["reason"]


def test_a_gradient_counts_without_an_optimizer(tmp_path):
    script = """
        layer = nn.Linear(4, 4)
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
        layer(torch.ones(2, 4)).clamp(min=0).sum().backward()
    """
    run = compared(tmp_path, script, status=1)
    assert (run["phase"], run["operator"]) == ("backward", "clamp")


def test_generated_tokens_are_compared(tmp_path):
    same = compared(tmp_path, GENERATING.format(scores="scores"), status=0)
    assert "The 5 tokens that it was seen to generate are the same" in same["reason"]

    equal = "torch.full_like(scores, 0.1)"
    rounded = f"{equal} / torch.arange(1, 21) * torch.arange(1, 21)"
    tie = f"scores if step < 2 else {rounded} if LATER else {equal}"
    near = compared(tmp_path, GENERATING.format(scores=tie), status=0)
    assert "first differ at token 3 of 5" in near["reason"]
    assert "either choice is right" in near["reason"]

    wrong = compared(tmp_path, GENERATING.format(scores="scores * (-1 if LATER else 1)"), status=1)
    assert "first differ at token 1 of 5" in wrong["reason"]
    assert "Rounding has not been shown" in wrong["reason"]


def test_losing_compilation_is_a_change(tmp_path):
    middle = "torch.compiler.disable(F.silu)(x) if LATER else F.silu(x)"
    setup = "model = torch.compile(model, backend='eager')"
    run = compared(tmp_path, training(middle=middle, setup=setup), status=1)
    assert "Less is compiled" in run["reason"]
    before, after = run["sides"]
    assert (before["compiled_share"], before["graph_breaks"]) == (1, 0)
    assert after["compiled_share"] < 1 <= after["graph_breaks"]


MODES = {"sides": ("eager", "compiled")}
COMPILED = "model = torch.compile(model)"


def test_casts_that_compiled_code_leaves_out_are_named_with_the_line_that_keeps_them(tmp_path):
    script = """
        f = torch.compile(lambda x: (x * x + x) * x - x)
        for step in range(4):
            f(torch.randn(64).bfloat16())
    """
    run = compared(tmp_path, script, "--torch", NEW, **MODES, status=0)
    assert run["finding"] == "rounding"
    assert "`torch._inductor.config.emulate_precision_casts = True`" in run["reason"]


def test_a_compiler_bug_is_named_with_a_way_to_leave_its_operator_to_eager(tmp_path):
    right = "grad_output * sigmoid * (1 + self * (1 - sigmoid))"
    write_patch(tmp_path, "torch/_decomp/decompositions.py", right, f"1.05 * {right}")
    options = ("--torch", NEW, "--patch", "change.diff")
    run = compared(tmp_path, training(setup=COMPILED), *options, **MODES, status=1)
    assert place(run) == ("changed", 0, "backward", None, "aten.silu_backward")
    assert "make_fallback(torch.ops.aten.silu_backward" in run["reason"]


def test_a_script_that_compiles_nothing_says_nothing_of_the_compiler(tmp_path):
    run = compared(tmp_path, training(), "--torch", NEW, **MODES, status=3)
    assert "the script compiles nothing" in run["reason"]


def test_a_key_of_a_wrong_compiled_result_is_in_no_report(tmp_path):
    (tmp_path / "customers.txt").write_text("acme_north")
    script = """
        name = open("customers.txt").read()
        def f(x):
            return {name: x + torch.compiler.is_compiling()}
        torch.compile(f, backend="eager")(torch.ones(3))
    """
    run = compared(tmp_path, script, "--torch", NEW, **MODES, status=1)
    assert "the compiler gets it wrong" in run["reason"]
    assert "acme" not in str(run) + (tmp_path / run["page"]).read_text()


def test_the_oldest_release_is_a_side_too(tmp_path):
    script = training(middle="x * x.sigmoid() if LATER else x / (1 + (-x).exp())")
    assert compared(tmp_path, script, sides=(OLDEST, NEW), status=0)["finding"] == "rounding"
    assert compared(tmp_path, script, sides=(NEW, OLDEST), status=0)["finding"] == "rounding"


def test_results_within_a_dataclass_are_seen(tmp_path):
    script = """
        import dataclasses
        @dataclasses.dataclass
        class Out:
            y: torch.Tensor
        f = torch.compile(lambda x: Out(x + torch.rand_like(x)))
        f(torch.ones(64))
    """
    run = compared(tmp_path, script, "--torch", NEW, **MODES, status=1)
    assert "other random numbers" in run["reason"]


def test_a_large_element_of_loaded_data_does_not_excuse_the_others(tmp_path):
    script = "nn.Identity()(torch.tensor([-1e9, 1.0, 2.0, 3.0 + LATER]))"
    assert compared(tmp_path, script, status=1)["phase"] == "data"


def test_a_tensor_that_is_filled_row_by_row_is_compared_once(tmp_path):
    setup = "rows = torch.zeros(300, 16)\nfor i in range(300): rows[i] = i + (LATER and i == 7)"
    run = compared(tmp_path, training(setup=setup, data="rows * 1"), status=1)
    assert (run["step"], run["phase"]) == (0, "data")


def test_a_number_from_the_data_is_not_in_the_script_of_an_operator(tmp_path):
    (tmp_path / "limit.txt").write_text("83412.57")
    middle = "x.clamp(0, float(open('limit.txt').read()))"
    setup = "nn.init.zeros_(model[0].weight); nn.init.zeros_(model[0].bias)"
    run = compared(tmp_path, training(middle=middle, setup=setup), status=1)
    assert "8341" not in (tmp_path / run["script"]).read_text()


def test_two_flag_sets_are_sides(tmp_path):
    sides = ("default", "torch.default_dtype=float64")
    run = compared(tmp_path, training(), "--torch", NEW, sides=sides, status=1)
    assert "float32 [8, 16] in the first run and float64 [8, 16]" in run["reason"]


def test_a_device_that_the_machine_lacks_is_no_pass(tmp_path):
    run = compared(tmp_path, training(), "--torch", NEW, sides=("cpu", "mps"), status=3)
    assert "The run with the device mps cannot be compared" in run["reason"]


def test_no_run_changes_a_file_and_only_free_runs_may_write(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    script = training(
        middle="x * x.sigmoid() if LATER else x / (1 + (-x).exp())",
        ending="open('log.txt', 'w'); print('ran', file=open('kept/log.txt', 'a'))",
    )
    compared(tmp_path, script, "--allow-write", "kept", status=0)
    assert not (tmp_path / "log.txt").exists()
    assert (kept / "log.txt").read_text() == "ran\nran\n"


def test_a_key_from_the_data_is_on_the_terminal_and_in_no_report(tmp_path):
    (tmp_path / "customers.txt").write_text("acme_north")
    script = """
        name = open("customers.txt").read()
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleDict({name: nn.LeakyReLU(0.2 if LATER else 0.1)})
            def forward(self, x):
                return self.heads[name](x)
        Heads()(torch.randn(8))
    """
    run = compared(tmp_path, script, status=1)
    assert run["module"].startswith("heads.")
    files = [path.read_text() for path in tmp_path.glob("results/train/*")]
    assert files
    assert not any("acme" in text for text in (*files, str(run)))
    assert "heads.acme_north" in cli("diff", OLD, NEW, "train.py", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpu", NEW, "train.py"], "cannot be compared"),
        (["compiled", "default", "train.py"], "cannot be compared"),
        (["cpu", "cuda", "train.py", "--device", "cpu"], "--device cannot go with"),
        (["eager", "compiled", "repros/sample"], "are compared on scripts"),
    ],
)
def test_sides_that_make_no_sense_are_refused(project, arguments, message):
    (project / "train.py").write_text(HEADER)
    assert message in cli("diff", *arguments, status=2).stderr


def test_a_few_elements_of_a_bundles_large_result_are_enough(tmp_path):
    source = """
        def f(x):
            y = x.new_ones(500_000).cumsum(0).sin() * 3
            y[7] += 1e-4 * (torch.__version__ >= "2.16")
            return y
    """
    write_bundle(tmp_path / "repros/few", textwrap.dedent(source))
    found = cli_json("diff", OLD, NEW, "few", "--flags", "eager", cwd=tmp_path, status=1)
    (change,) = found["changes"]
    assert change["eager"] == "changed"
    assert "in 1 of 500,000 elements" in change["detail"]
