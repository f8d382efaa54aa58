"""Kernel files as their authors write them: backward passes, autotuning, real sizes, and what they
ask of Triton.
"""

import contextlib
import textwrap

import pytest
from helpers import NEW, cells, cli, cli_json, with_torch
from repromatrix.driver.cells.variation import VaryOptions
from repromatrix.driver.planning.planner import Options, open_planner
from repromatrix.driver.running.cell_jobs import RunOptions

pytestmark = pytest.mark.workers
ON = ("--torch", NEW, "--device", "cpu")
IMPORTS = "import torch, triton\nimport triton.language as tl\nfrom torch import nn\n"
SCALE = """
@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)

def scaled(x, factor):
    x = x.contiguous()
    out = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), factor, BLOCK=64)
    return out
"""
FUNCTION = """
class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: scaled(x, 2.0))
    backward = staticmethod(lambda context, gradient: scaled(gradient, %s))
"""
TUNED = """
configs = [triton.Config({"BLOCK": 128}, num_warps=2), triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 32})]
tuned = triton.autotune(configs, key=["count"], %s)(scale)

def run(x, out, grid=lambda meta: (triton.cdiv(100, meta["BLOCK"]),)):
    tuned[grid](x, out, x.numel(), 2.0)
    return out
"""
PRODUCT = """
@triton.jit
def product(S, V, O):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    s = tl.load(S + at).to(tl.float32)
    p = tl.exp(s - tl.max(s, 1)[:, None])
    p = (p / tl.sum(p, 1)[:, None]).to(tl.float16)
    total = tl.zeros((32, 32), %s)
    for part in range(8):
        chosen = tl.where(tl.arange(0, 32)[None, :] // 4 == part, p, 0.0).to(tl.float16)
        total = (total * 1.0 + tl.dot(chosen, tl.load(V + at))).to(total.dtype)
    tl.store(O + at, total * %s)

def run(x):
    out = torch.empty_like(x)
    product[(1,)](x, x, out)
    return out
"""
DESCRIPTORS = """
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def copy(source, target):
    made = tl.make_tensor_descriptor(target, [32, 16], [16, 1], [16, 16])
    made.store([tl.program_id(0) * 16, 0], source.load([tl.program_id(0) * 16, 0]) * 2)

def run(x):
    out = torch.empty_like(x)
    copy[(2,)](TensorDescriptor(x, [%s, 16], [16, 1], [16, 16]), out)
    return out
"""
DRIVER = """
DEVICE = triton.runtime.driver.active.get_active_torch_device()
PROCESSORS = triton.runtime.driver.active.utils.get_device_properties(DEVICE.index)["multiprocessor_count"]

def run(x):
    assert x.device == DEVICE and triton.runtime.driver.active.get_current_target().backend == "cuda"
    out = torch.empty_like(x)
    kernel = scale.warmup(x, out, 100, 2.0, BLOCK=128, grid=(1,))
    kernel._init_handles()
    kernel[(min(PROCESSORS, kernel.n_regs, kernel.metadata.shared), 1, 1)](x, out, 100, 2.0)
    return out
"""
ROW_SUM = """
@triton.jit
def row_sum(source, target, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + tl.program_id(0), tl.sum(tl.load(source + tl.program_id(0) * width + at, at < width, 0.0), 0))

def run(x, block):
    x = x.contiguous()
    out = x.new_empty(len(x))
    row_sum[(len(x),)](x, out, x.shape[1], BLOCK=block)
    return out
"""
HALVES = "torch.randn(32, 32).half()"
WEIGHTED = "(x.float().softmax(1) @ x.float()).half()"


def kernel_file(code, candidate, reference="x * 2", inputs="torch.randn(100)"):
    return f"""{IMPORTS}{code}
class Model(nn.Module):
    def forward(self, x):
        return {reference}

class ModelNew(nn.Module):
    def forward(self, x):
        return {candidate}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""


# By name: the file, its verdict, and a part of the reason.
CASES = {
    "right_backward": (
        kernel_file(SCALE + FUNCTION % 2.0, "Double.apply(x)"),
        "identical",
        "All 2 results",
    ),
    "wrong_backward": (
        kernel_file(SCALE + FUNCTION % -7.0, "Double.apply(x)"),
        "diverges",
        "gradient args[0].grad",
    ),
    "forward_only": (kernel_file(SCALE, "x + scaled(x, 1.0)"), "identical", "has no backward pass"),
    "second_configuration": (
        kernel_file(SCALE + TUNED % "", "run(x, torch.empty_like(x), (1,))"),
        "diverges",
        "It fails with 1 of the 2 autotune configurations that were run: scale(BLOCK=32).",
    ),
    "tuned_in_place": (
        kernel_file(SCALE + TUNED % "", "run(y := x.clone(), y)"),
        "diverges",
        "`restore_value`",
    ),
    "restored": (
        kernel_file(SCALE + TUNED % "restore_value=['target']", "run(y := x.clone(), y)"),
        "identical",
        "bitwise equal",
    ),
    "rounds_before_dot": (
        kernel_file(PRODUCT % ("tl.float32", 1), "run(x)", WEIGHTED, HALVES),
        "rounding",
        "Its own rounding explains that",
    ),
    "rounds_and_scales": (
        kernel_file(PRODUCT % ("tl.float32", 1.002), "run(x)", WEIGHTED, HALVES),
        "diverges",
        "That may be a mistake",
    ),
    "narrow_accumulator": (
        kernel_file(PRODUCT % ("tl.float16", 1), "run(x)", WEIGHTED, HALVES),
        "diverges",
        "adds up in a float16 accumulator",
    ),
    "descriptors": (
        kernel_file(DESCRIPTORS % 32, "run(x)", inputs="torch.randn(32, 16)"),
        "identical",
        "bitwise",
    ),
    "long_descriptor": (
        kernel_file(DESCRIPTORS % 32, "run(x)", inputs="torch.randn(30, 16)"),
        "diverges",
        "reads 32 elements past the end of source",
    ),
    "driver": (
        kernel_file(SCALE + DRIVER, "run(x)", inputs="torch.randn(100, device=DEVICE)"),
        "identical",
        "bitwise",
    ),
    "asks_too_much": (
        kernel_file("", "triton.runtime.driver.active.get_benchmarker()"),
        "inconclusive",
        "only a GPU has Driver.get_benchmarker",
    ),
    "wrong_at_full_size": (
        kernel_file(ROW_SUM, "run(x, 2**16)", "x.sum(1)", "torch.rand(32, 2**17)"),
        "diverges",
        "32 of 32 elements",
    ),
    "lacking_function": (
        kernel_file(
            SCALE.replace("* factor", "* tl.extra.libdevice.byte_perm(at, at, at)"),
            "scaled(x, 2.0)",
        ),
        "inconclusive",
        "Triton's interpreter cannot run a kernel",
    ),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for name, (source, _, _) in CASES.items():
        (folder / f"{name}.py").write_text(source)
    options = Options(
        results=folder / "results", torch=[NEW], device=["cpu"], varying=VaryOptions(False)
    )
    with contextlib.chdir(folder), open_planner(options, RunOptions()) as planner:
        return {
            record.repro: record for record in planner.runner.run(planner.plan([str(folder)]).cells)
        }


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_on_the_given_input(ran, name):
    _, verdict, words = CASES[name]
    assert (ran[name].verdict, words in ran[name].reason) == (verdict, True), ran[name].reason


def test_only_a_kernel_without_a_backward_pass_has_that_limitation(ran):
    kinds = {
        name: [one.kind for one in ran[name].limitations]
        for name in ("right_backward", "forward_only")
    }
    assert kinds == {"right_backward": ["device"], "forward_only": ["device", "gradients"]}


NORM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x / (x.abs().mean(1, keepdim=True) + 1) * self.weight

def get_inputs():
    return [torch.rand(4, 64)]

def get_init_inputs():
    return [64]
"""
SOLUTION = """
DECLARED = {"contiguous": True}

def get_inputs():
    raise SystemExit("The problem's inputs are the ones that count.")

class ModelNew(Model):
    def __init__(self, width):
        super().__init__(width)
        self.block = 1 << (width - 1).bit_length()

    def forward(self, x):
        x = x.as_strided(x.shape, (x.shape[1], 1))
        return x / (x.abs().sum(1, keepdim=True) / self.block + 1) * self.weight
"""


def test_a_solution_apart_from_its_problem_is_varied_in_its_constructor(tmp_path):
    (tmp_path / "problem.py").write_text(NORM)
    (tmp_path / "solution.py").write_text(SOLUTION)
    cell = cells("--reference", "problem.py", "solution.py", *ON, cwd=tmp_path, status=1)[
        "solution"
    ]
    assert (
        "(in the constructor too)" in cell["reason"] and "is not a power of two" in cell["reason"]
    )
    assert "--reference problem.py" in (tmp_path / "results/solution/issue.md").read_text()

    (failing,) = cell["variants"]["failing"]
    (again,) = cells(
        failing["bundle"], *ON, "--no-vary", "--git-bisect", cwd=tmp_path, status=1
    ).values()
    assert again["verdict"] == "diverges"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--reference", "absent.py", "solution.py"], "absent.py is not a file"),
        (
            ["--reference", "solution.py", "solution.py"],
            "does not define Model and get_init_inputs",
        ),
        (["--reference", "problem.py", "problem.py"], "does not define ModelNew"),
        (["solution.py"], "Name their file with --reference"),
    ],
)
def test_a_wrong_reference_is_named(tmp_path, arguments, words):
    (tmp_path / "problem.py").write_text(NORM)
    (tmp_path / "solution.py").write_text(SOLUTION)
    assert words in cli("run", *arguments, *ON, cwd=tmp_path, status=2).stderr


def test_a_failure_on_a_smaller_input_counts_only_as_a_variant(tmp_path):
    source = kernel_file("", "x * 3", inputs="torch.rand(4096, 2**20)").replace(
        ", triton\nimport triton.language as tl", ""
    )
    (tmp_path / "huge.py").write_text(source)
    verdicts = [
        cli_json("run", "huge.py", *ON, vary, cwd=tmp_path)["cells"][0]
        for vary in ("--no-vary", "--vary")
    ]
    assert [(cell["verdict"], cell["confirmed"]) for cell in verdicts] == [
        ("inconclusive", None),
        ("diverges", True),
    ]
    assert all(cell["reason"].startswith("The given input was not judged.") for cell in verdicts)


IN_PROCESS = """
from unittest import mock
import harness
from harness.engine.torch_private.kernels import checks, sampling
from kernels import *

def verdict(candidate, reference=lambda x: x * 2, size=64 * 400):
    result = harness.check(reference, (torch.rand(size) + 1,), candidate=candidate, backward=False)
    print(result.verdict, *(one["kind"] for one in result.limitations), "refuses" in result.reason)

verdict(root, torch.rsqrt, 16)
with mock.patch.object(checks, "mask_of", lambda mask, pointers: None):
    verdict(lambda x: scaled(x, 2.0))
with mock.patch.multiple(sampling, FIRST_SECONDS=0.005, WHOLE_SECONDS=0.0, SAMPLE_SECONDS=0.0):
    verdict(lambda x: scaled(x, 2.0))
    verdict(wrong_at_the_end)
    verdict(lambda x: scaled(x, 1.0) * 2)
    verdict(lambda x: scaled(scaled(x, 1.0), 2.0))
    verdict(lambda x: scaled(x, 2.0).add_(0))
    with mock.patch.object(sampling, "LONGEST_SECONDS", 0.0):
        verdict(lambda x: scaled(x, 1.0) * 2)
"""
BY_NAME = """
from triton.language import load
from triton.language.extra.libdevice import rsqrt

@triton.jit
def inverse_root(source, target):
    tl.store(target + tl.arange(0, 16), rsqrt(load(source + tl.arange(0, 16))))

def root(x):
    inverse_root[(1,)](x, out := torch.empty_like(x))
    return out

def wrong_at_the_end(x):
    return scaled(torch.cat([x[:-1], x[:1]]), 2.0)
"""


def test_check_takes_functions_by_name_owns_its_errors_and_samples_a_slow_grid(
    tmp_path, monkeypatch
):
    (tmp_path / "kernels.py").write_text(IMPORTS + SCALE + textwrap.dedent(BY_NAME))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    found = [line.removesuffix(" False") for line in with_torch(IN_PROCESS, tmp_path).splitlines()]
    assert found[0] in ("identical device", "rounding device")
    assert found[1:] == [
        "error",
        "identical device size",
        "diverges device size",
        # Something reads what the sampled launch has written, so all programs run.
        *["identical device"] * 3,
        "inconclusive",
    ]
