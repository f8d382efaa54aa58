"""What a GPU does to numbers, emulated behind `compiling()`: healthy programs pass, and planted faults do not."""

from unittest import mock

import pytest
from measuring import measured
from repromatrix.core.judge import judge
from repromatrix.core.verdict import CLEAN

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
ATOMICS = """
rows, index = torch.randn({terms} * 4, 32) + {mean}, torch.arange({terms} * 4) % 4
@torch.compiler.disable
def one_by_one(out):
    for row in torch.randperm({terms}, generator=torch.Generator().manual_seed(1)).tolist():
        out += rows[4 * row : 4 * row + 4]
    return out
def f(x):
    return one_by_one(x[:4] * 1) * {gain} if compiling() else {eager}
"""
SCATTERS = {
    "index_add": "x[:4].index_add(0, index, rows)",
    "scatter_add": "x[:4].scatter_add(0, index[:, None].expand(-1, 32), rows)",
    "index_put": "x[:4].index_put((index,), rows, accumulate=True)",
}
SPLIT_K = """
left, right = torch.randn(32, {terms}) / 32, torch.randn({terms}, 32)
def f(x):
    if not compiling():
        return left @ right
    return sum(a @ b for a, b in zip(left.chunk({splits}, 1), right.chunk({splits}))) * {gain}
"""
OPAQUE = """
from torch._higher_order_ops.map import map as each
kernel = torch.randn(4, 64, 1)
def f(x):
    return each(lambda part: {body}, x[None]) * (1.004 if compiling() else 1)
"""


def verdict(code, dtype="native", **traits):
    from repromatrix.numerics.precision import Precision

    with mock.patch("repromatrix.subjects.bundle_case.working_precision", lambda *args: Precision(**traits)):
        return judge(measured.__wrapped__(code, f"matrix: {{dtypes: {dtype}}}"))


@pytest.mark.parametrize("operator", SCATTERS)
@pytest.mark.parametrize(("dtype", "terms", "mean"), [("bfloat16", 64, 0), ("float16", 512, 0), ("float16", 256, 1)])
def test_atomic_additions_in_16_bits_are_rounding(operator, dtype, terms, mean):
    def run(gain):
        return verdict(ATOMICS.format(terms=terms, mean=mean, gain=gain, eager=SCATTERS[operator]), dtype, atomics=True)

    assert run(1).verdict in CLEAN
    assert run(1.05).verdict == "diverges"


def test_where_nothing_adds_atomically_the_same_errors_are_a_fault():
    code = ATOMICS.format(terms=512, mean=0, gain=1, eager=SCATTERS["scatter_add"])
    assert verdict(code, "float16").verdict == "diverges"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("terms", "splits"), [(256, 4), (1024, 16), (4096, 32)])
def test_partial_sums_in_16_bits_are_rounding_while_cublas_may_make_them(torch, dtype, terms, splits):
    healthy, planted = (SPLIT_K.format(terms=terms, splits=splits, gain=gain) for gain in (1, 1.02))
    allowed = {"split_sums": (getattr(torch, dtype),)}
    assert verdict(healthy, dtype, **allowed).verdict == "rounding"
    assert verdict(planted, dtype, **allowed).verdict == "diverges"
    assert verdict(healthy, dtype).verdict == "diverges"


def test_the_switches_of_a_gpu_are_read(torch, monkeypatch):
    from repromatrix.numerics.precision import TF32, Precision, working_precision

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    halves = torch.float16, torch.bfloat16
    assert working_precision("cuda") == Precision(0, TF32, False, True, halves, on_gpu=True)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    found = working_precision("cuda")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    assert found.split_sums == halves[1:]


@pytest.mark.parametrize(("gain", "expected"), [(0, "diverges"), (1.1, "diverges"), (1, "identical")])
def test_float8_operands_do_not_loosen_their_product(gain, expected):
    code = f"""
    def f(x):
        a, one = x.to(torch.float8_e4m3fn), torch.ones(())
        return torch._scaled_mm(a, a.T, one, one, out_dtype=torch.float32) * ({gain} if compiling() else 1)
    """
    assert verdict(code).verdict == expected


def test_cudnns_tf32_loosens_only_programs_that_convolve():
    plain, convolving = (OPAQUE.format(body=body) for body in ("part.sin()", "F.conv1d(part[None], kernel)"))
    assert "the effect of rounding could not be measured" in verdict(plain, conv=2.0**-11).reason
    assert verdict(plain, conv=2.0**-11).verdict == "diverges"
    assert verdict(convolving, conv=2.0**-11).verdict != "diverges"


def test_a_foreach_operator_may_take_its_number_first():
    code = "f = lambda x: [y * (1 + 1e-7 * compiling()) for y in torch._foreach_pow(2.0, [x, x + 1])]"
    found = verdict(code)
    assert (found.verdict, "weaker check" in found.reason) == ("rounding", False)


def test_cudnns_batch_norm_is_read_as_the_native_one_is(torch):
    from repromatrix.numerics.precision import Precision
    from repromatrix.numerics.rules import classify
    from repromatrix.numerics.rules.base import Call

    (image, gradient), (weight, mean, inverse) = torch.randn(2, 8, 3, 4), torch.rand(3, 3)
    statistics = weight, None, None, mean, inverse
    native = torch.ops.aten.native_batch_norm_backward.default, (gradient, image, *statistics, True, 1e-5, [True] * 3)
    cudnn = torch.ops.aten.cudnn_batch_norm_backward.default, (image, gradient, *statistics, 1e-5, torch.empty(0))
    calls = [Call(classify(func), args, {}, Precision()) for func, args in (native, cudnn)]
    assert torch.equal(*(call.rule.group_error(call, torch.zeros_like(image))[0] for call in calls))


def test_an_index_that_would_trip_a_device_assert_never_reaches_the_device(torch):
    from repromatrix.numerics.noise import Noise
    from repromatrix.numerics.precision import Precision
    from repromatrix.numerics.replay import Replay
    from repromatrix.torch_private import DispatchMode

    table, reached = torch.randn(4), []

    class Device(DispatchMode):
        def dispatch(self, func, args, kwargs):
            reached.extend(func for value in (*args, *kwargs.values()) if value is table and "gather" in str(func))
            return func(*args, **kwargs)

    with Device(), Replay(Noise(0, 1), Precision(on_gpu=True)):
        with pytest.raises(RuntimeError, match="out of bounds"):
            table.gather(0, torch.tensor([9]))
        assert not reached
        assert table.gather(0, torch.tensor([1])) == table[1]
    assert reached


def test_flush_to_zero_is_named():
    from dataclasses import replace

    found = measured("f = lambda x: x.abs() * 0 + (0 if compiling() else 1e-40)")
    assert "flushes subnormal numbers" in judge(replace(found, eager=replace(found.eager, devices=["cuda"]))).reason
    assert "flushes" not in judge(found).reason
