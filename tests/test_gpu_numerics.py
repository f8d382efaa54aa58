"""What a GPU does to numbers, emulated behind `compiling()`: healthy programs pass, and planted
faults do not.
"""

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
ACCUMULATOR = """
left, right = torch.randn(32, {terms}) / 32, torch.randn({terms}, 32)
@torch.compiler.disable
def step_by_step():
    total = left.new_zeros(32, 32)
    for a, b in zip(left.split({step}, 1), right.split({step})):
        total = (total + a.double() @ b.double()).to(left.dtype)
    return total
def f(x):
    return step_by_step() * {gain} if compiling() else left @ right
"""
CUDNN_ATTENTION = """
def f(x):
    q = x.view(1, 2, 32, 32).tanh()
    k, v = q.flip(2), q.flip(3)
    if compiling() or x.element_size() > 2:  # As scaled_dot_product_attention chooses another kernel for wide types.
        weights = (q @ k.mT / 32 ** 0.5).double().softmax(-1)
        return (weights @ v.double() * ({gain} if compiling() else 1)).to(x.dtype)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[0]
"""
OPAQUE = """
from torch._higher_order_ops.hints_wrap import hints_wrapper
kernel = torch.randn(4, 64, 1)
def f(x):
    assert x.dtype == torch.float32
    return hints_wrapper(lambda part: {body}, (x,), {{}}, hints={{}}) * (1.004 if compiling() else 1)
"""


def verdict(code, dtype="native", **traits):
    from repromatrix.engine.numerics.precision import Precision

    with mock.patch(
        "repromatrix.engine.bundles.bundle_case.working_precision",
        lambda *args: Precision(**traits),
    ):
        return judge(measured.__wrapped__(code, f"matrix: {{dtypes: {dtype}}}"))


@pytest.mark.parametrize("operator", SCATTERS)
@pytest.mark.parametrize(
    ("dtype", "terms", "mean"), [("bfloat16", 64, 0), ("float16", 512, 0), ("float16", 256, 1)]
)
def test_atomic_additions_in_16_bits_are_rounding(operator, dtype, terms, mean):
    def run(gain):
        return verdict(
            ATOMICS.format(terms=terms, mean=mean, gain=gain, eager=SCATTERS[operator]),
            dtype,
            atomics=True,
        )

    assert run(1).verdict in CLEAN
    assert run(1.05).verdict == "diverges"


def test_where_nothing_adds_atomically_the_same_errors_are_a_fault():
    code = ATOMICS.format(terms=512, mean=0, gain=1, eager=SCATTERS["scatter_add"])
    assert verdict(code, "float16").verdict == "diverges"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("terms", "splits"), [(256, 4), (1024, 16), (4096, 32)])
def test_partial_sums_in_16_bits_are_rounding_while_cublas_may_make_them(
    torch, dtype, terms, splits
):
    healthy, planted = (SPLIT_K.format(terms=terms, splits=splits, gain=gain) for gain in (1, 1.02))
    allowed = {"split_sums": (getattr(torch, dtype),)}
    assert verdict(healthy, dtype, **allowed).verdict == "rounding"
    assert verdict(planted, dtype, **allowed).verdict == "diverges"
    assert verdict(healthy, dtype).verdict == "diverges"


def test_the_switches_of_a_gpu_are_read(torch, monkeypatch):
    from repromatrix.engine.numerics.precision import TF32, Precision, working_precision

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    halves = torch.float16, torch.bfloat16
    assert working_precision("cuda") == Precision(0, TF32, False, True, halves)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    found = working_precision("cuda")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    assert found.split_sums == halves[1:]


def test_accumulation_in_float16_is_recorded_and_read(torch, monkeypatch):
    from repromatrix.engine.numerics.precision import working_precision
    from repromatrix.engine.recording.global_settings import changed_since, defaults

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert working_precision("cuda").narrow_accumulators == (torch.float16,)
        assert (
            changed_since(defaults())["torch.backends.cuda.matmul.allow_fp16_accumulation"] is True
        )
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize(("terms", "step"), [(256, 16), (4096, 8), (512, 1)])
def test_a_float16_accumulator_is_rounding_only_while_it_is_allowed(torch, terms, step):
    healthy, planted = (ACCUMULATOR.format(terms=terms, step=step, gain=gain) for gain in (1, 1.02))
    allowed = {"narrow_accumulators": (torch.float16,)}
    assert verdict(healthy, "float16", **allowed).verdict == "rounding"
    assert verdict(planted, "float16", **allowed).verdict == "diverges"
    assert verdict(healthy, "float16").verdict == "diverges"


@pytest.fixture
def cudnn_attention(torch):
    """A CPU kernel for it which, like cuDNN's up to torch 2.12, reads whatever is not bfloat16 as
    float16.
    """

    def kernel(query, key, value, *options, **named):
        def as_read(tensor):
            halves = (
                tensor if tensor.element_size() == 2 else tensor.contiguous().view(torch.float16)
            )
            return (
                halves.flatten()[: tensor.numel()]
                .view(tensor.shape)
                .float()
                .nan_to_num(0, 0, 0)
                .clamp(-2, 2)
            )

        scores = as_read(query) @ as_read(key).mT / query.shape[-1] ** 0.5
        out = (scores.softmax(-1) @ as_read(value)).to(query.dtype)
        nothing = [torch.zeros(0, dtype=torch.long) for _ in range(5)]
        return out, scores.logsumexp(-1), *nothing[:2], 0, 0, *nothing[2:]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", kernel, "CPU")
        yield


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cudnns_attention_is_never_given_wider_operands(torch, cudnn_attention, dtype):
    operands = torch.randn(3, 1, 2, 32, 32).tanh().to(getattr(torch, dtype))
    eager = torch.ops.aten._scaled_dot_product_cudnn_attention(*operands, None, True)[0]
    with replay_on_gpu():
        replayed = torch.ops.aten._scaled_dot_product_cudnn_attention(*operands, None, True)[0]
    assert 0 < (replayed - eager).abs().max() < 0.02
    assert verdict(CUDNN_ATTENTION.format(gain=1), dtype).verdict == "rounding"
    assert verdict(CUDNN_ATTENTION.format(gain=1.1), dtype).verdict == "diverges"


def test_a_call_is_repeated_with_cudnns_attention_as_it_was_switched(torch):
    from repromatrix.engine.sides.modes import in_modes, read_modes

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        modes = read_modes()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with in_modes(modes):
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("gain", "expected"), [(0, "diverges"), (1.1, "diverges"), (1, "identical")]
)
def test_float8_operands_do_not_loosen_their_product(gain, expected):
    code = f"""
    def f(x):
        a, one = x.to(torch.float8_e4m3fn), torch.ones(())
        return torch._scaled_mm(a, a.T, one, one, out_dtype=torch.float32) * ({gain} if compiling() else 1)
    """
    assert verdict(code).verdict == expected


def test_cudnns_tf32_loosens_only_programs_that_convolve():
    plain, convolving = (
        OPAQUE.format(body=body) for body in ("part.sin()", "F.conv1d(part[None], kernel)")
    )
    assert "the effect of rounding could not be measured" in verdict(plain, conv=2.0**-11).reason
    assert verdict(plain, conv=2.0**-11).verdict == "diverges"
    assert verdict(convolving, conv=2.0**-11).verdict != "diverges"


def test_a_foreach_operator_may_take_its_number_first():
    code = (
        "f = lambda x: [y * (1 + 1e-7 * compiling()) for y in torch._foreach_pow(2.0, [x, x + 1])]"
    )
    found = verdict(code)
    assert (found.verdict, "weaker check" in found.reason) == ("rounding", False)


def test_cudnns_batch_norm_is_read_as_the_native_one_is(torch):
    from repromatrix.engine.numerics.precision import Precision
    from repromatrix.engine.numerics.rules import classify
    from repromatrix.engine.numerics.rules.base import OperatorCall

    (image, gradient), (weight, mean, inverse) = torch.randn(2, 8, 3, 4), torch.rand(3, 3)
    statistics = weight, None, None, mean, inverse
    native = (
        torch.ops.aten.native_batch_norm_backward.default,
        (gradient, image, *statistics, True, 1e-5, [True] * 3),
    )
    cudnn = (
        torch.ops.aten.cudnn_batch_norm_backward.default,
        (image, gradient, *statistics, 1e-5, torch.empty(0)),
    )
    calls = [OperatorCall(classify(func), args, {}, Precision()) for func, args in (native, cudnn)]
    assert torch.equal(*(call.rule.group_error(call, torch.zeros_like(image))[0] for call in calls))


@pytest.fixture
def all_on_gpu(monkeypatch):
    monkeypatch.setattr(
        "repromatrix.engine.numerics.rules.asserting.is_on_gpu", lambda value: True, raising=False
    )


def replay_on_gpu():
    from repromatrix.engine.numerics.noise import Noise
    from repromatrix.engine.numerics.precision import Precision
    from repromatrix.engine.numerics.replay import Replay

    return Replay(Noise(0, 1), Precision(atomics=True))


@pytest.mark.parametrize("in_float64", [False, True])
def test_an_index_that_would_trip_a_device_assert_never_reaches_the_device(
    torch, all_on_gpu, in_float64
):
    from repromatrix.engine.numerics.reference import Widen
    from repromatrix.engine.torch_private import DispatchMode

    table, reached = torch.randn(4, dtype=torch.float64), []

    class Device(DispatchMode):
        def dispatch(self, func, args, kwargs):
            reached.extend(
                func
                for value in (*args, *kwargs.values())
                if value is table and "gather" in str(func)
            )
            return func(*args, **kwargs)

    with Device(), Widen(None) if in_float64 else replay_on_gpu():
        with pytest.raises(RuntimeError, match="out of bounds"):
            table.gather(0, torch.tensor([9]))
        assert not reached
        assert table.gather(0, torch.tensor([1])) == table[1]
    assert reached


def test_operators_that_depend_on_the_device_are_not_tried_on_the_cpu(torch, all_on_gpu):
    unmovable = torch.empty(2, device="meta")
    with torch.library._scoped_library("gpu_only", "DEF") as library, replay_on_gpu():
        library.define("index_rows(Tensor x) -> Tensor")
        library.impl("index_rows", torch.empty_like, "Meta")
        torch.ops.aten._assert_tensor_metadata(unmovable, device=unmovable.device)
        assert torch.ops.gpu_only.index_rows(unmovable).is_meta


def test_flush_to_zero_is_named():
    from dataclasses import replace

    found = measured("f = lambda x: x.abs() * 0 + (0 if compiling() else 1e-40)")
    on_gpu = replace(found.result, eager=replace(found.eager, devices=["cuda"]))
    assert "flushes subnormal numbers" in judge(replace(found, result=on_gpu)).reason
    assert "flushes" not in judge(found).reason
