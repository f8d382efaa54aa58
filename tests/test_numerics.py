"""The worker's side, in this process and on one torch release.

Dynamo traces, and nothing is built.
"""

import itertools

import pytest
from cases import CASES, IN_WORKERS
from helpers import write_bundle
from measuring import measured
from repromatrix.core.jobs import ProgramSpec
from repromatrix.core.judge import judge

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch")]


@pytest.mark.parametrize("name", [name for name in CASES if name not in IN_WORKERS])
def test_verdict(name):
    code, meta, verdict, words = CASES[name]
    found = judge(evidence := measured(code, meta))
    assert found.verdict == verdict, found.reason
    assert words and words in found.reason
    has_problem = bool(evidence.comparison and evidence.comparison.problems.first)
    assert has_problem == (name in ("bit_cast", "numpy"))


@pytest.mark.parametrize("name", ["hard_cast", "rounded_for_one_use", "complex"])
def test_an_error_as_large_as_the_stated_resolution_does_not_pass(name):
    code, meta = CASES[name][:2]
    resolution = judge(measured(code, meta)).resolution
    spoilt = (
        f"{code}\nhealthy = f\nf = lambda x: healthy(x) * ({1 + 1.5 * resolution} "
        "if compiling() else 1)"
    )
    assert 0 < resolution < 0.05
    assert judge(measured(spoilt, meta)).verdict == "diverges"


def test_severity_goes_by_the_results_own_scale_and_equal_results_have_no_resolution():
    names = (
        "negligible",
        "scale_fp32",
        "scale_bf16",
        "gradient",
        "shape",
        "mask_nan",
        "lost_update",
        "aliasing",
    )
    assert [judge(measured(*CASES[name][:2])).severity for name in names] == [
        "negligible",
        "small",
        "small",
        *["large"] * 5,
    ]
    assert judge(measured(*CASES["equal"][:2])).resolution is None


def test_the_stock_checks_stand_beside_ours():
    output = measured(*CASES["scale_fp32"][:2]).outputs[0]
    assert (output.checks.same, output.checks.assert_close) == (True, False)
    assert output.differences.compiled_error > 100 * output.differences.eager_error > 0


def test_casts_keep_layout_sharing_ties_and_masks(torch):
    from repromatrix.engine.numerics.tensors import Converter, convert_in_place

    base, cast = torch.arange(24.0).view(4, 6), Converter("cpu", torch.bfloat16, copy=True)
    gapped, wide = cast(base[1:, ::2]), cast(base[0].expand(3, 6))
    assert (gapped.stride(), gapped.storage_offset(), wide.stride()) == ((6, 2), 6, (0, 1))
    assert gapped.untyped_storage().data_ptr() == wide.data_ptr()
    masks = torch.tensor([torch.finfo().min, -torch.inf, -1e9, 2.0])
    assert Converter("cpu", torch.float16)(masks).tolist() == [-65504.0, -torch.inf, -65504.0, 2.0]
    a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    b.weight = a.weight
    convert_in_place([*a.parameters(), *b.parameters()], "cpu", torch.float16)
    assert (a.weight is b.weight, b.weight.dtype) == (True, torch.float16)


def test_reduced_precision_is_rounding_only_where_it_is_allowed(tmp_path, torch):
    """This CPU has no TF32, so its operands are cut by hand, as the hardware would."""
    from repromatrix.engine.bundles.bundle_case import BundleCase
    from repromatrix.engine.bundles.program import Program
    from repromatrix.engine.bundles.run import Run
    from repromatrix.engine.numerics.compare import CompareOptions, compare
    from repromatrix.engine.numerics.precision import TF32, Precision, roundoff_of

    def tf32(x):
        cut = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return cut @ cut.T

    def faults(function, precision):
        compiled = Run(side.program, side.instance(), function).observe()
        side.precision = precision
        return compare(side, compiled, CompareOptions()).faulty_outputs

    side = BundleCase(Program(ProgramSpec(str(write_bundle(tmp_path, "f = lambda x: x @ x.T")))))
    assert (faults(tf32, Precision()), faults(tf32, Precision(TF32))) == (1, 0)
    assert faults(lambda x: tf32(x) * 1.02, Precision(TF32)) == 1
    x = torch.randn(128, 128)
    assert (
        roundoff_of(tf32(x).fill_diagonal_(0), (x.double() @ x.double().T).fill_diagonal_(0))
        == TF32
    )


def test_every_rule_names_an_operator_that_torch_has(torch):
    from fnmatch import filter as matching

    from repromatrix.engine.numerics.rules import table

    full = [name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()]
    known = {
        name.removeprefix("aten::").removeprefix("_foreach_").removesuffix("_") for name in full
    }
    assert [name for name in table() if not matching(known, name + "*" * name.endswith("::"))] == []


@pytest.mark.parametrize(("own", "expected"), [({}, True), ({"max_autotune": False}, False)])
def test_a_flag_sets_own_option_beats_its_mode(torch, own, expected):
    from repromatrix.core import flags

    settings = {"mode": "max-autotune", **own}
    with torch._inductor.config.patch(max_autotune=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch,
            "compile",
            lambda fn, mode=None, options=None: (
                torch._TorchCompileInductorWrapper(mode, options, None).config
            ),
        )
        exec("\n".join(flags.compiler_statements(settings)), {"torch": torch})
        patches = eval(flags.compile_call(settings, "None"), {"torch": torch})
        assert patches.get("max_autotune", torch._inductor.config.max_autotune) is expected
        assert patches["coordinate_descent_tuning"]


LAST_DIGITS = "f = lambda x: x.exp().flip(1).cumsum(1)[:, -1] {} if compiling() else x.exp().sum(1)"


def test_last_digits_pass_without_a_replay():
    evidence = measured(LAST_DIGITS.format(""))
    assert (judge(evidence).verdict, evidence.comparison.replays) == ("rounding", 0)


@pytest.mark.parametrize(
    "code",
    [
        LAST_DIGITS.format("* (1 + 2**-21)"),  # Every element is near, but all err the same way.
        # Nothing is rounded.
        "f = lambda x: x.relu().nextafter(x + 9) if compiling() else x.relu()",
        "f = lambda x: x.clamp(max=0.3).nextafter(x + 9) if compiling() else x.clamp(max=0.3)",
        "f = lambda x: (x * 4).floor().nextafter(x * 9) if compiling() else (x * 4).floor()",
    ],
)
def test_what_only_looks_like_last_digits_is_left_to_the_replays(code):
    assert measured(code).comparison.replays


def test_freezing_is_allowed_for_only_where_it_is_on(torch, tmp_path):
    from repromatrix.engine.bundles.bundle_case import BundleCase
    from repromatrix.engine.bundles.program import Program
    from repromatrix.engine.bundles.run import Run
    from repromatrix.engine.numerics.compare import CompareOptions, compare

    case = BundleCase(
        Program(ProgramSpec(str(write_bundle(tmp_path, CASES["freezing"][0])), dtype="bfloat16"))
    )
    instance = case.new_instance()
    model = instance.model
    model.conv = torch.nn.utils.fuse_conv_bn_eval(model.conv.float(), model.norm.float()).bfloat16()
    model.norm = torch.nn.Identity()
    compiled = Run(case.program, instance).observe()
    faults = [
        compare(case, compiled, CompareOptions(folds_weights=folds)).faulty_outputs
        for folds in (False, True)
    ]
    assert faults == [1, 0]


def test_an_exception_that_rounding_decides_is_no_divergence():
    code = "def f(x):\n    assert compiling() or x.sin().sum().item() != TOTAL\n    return x + 1\n"
    code += (
        "TOTAL = torch.load(os.path.join(os.path.dirname(__file__), 'input.pt')).sin().sum().item()"
    )
    found = judge(measured(code))
    assert found.verdict == "inconclusive"
    assert "so does eager on another run or with other rounding" in found.reason


def test_eagers_exception_is_not_held_against_the_compiler_after_a_cast():
    code = "f = lambda x: x + 1 if compiling() else x.mm(torch.ones(32, 32, dtype=torch.float32))"
    assert judge(measured(code, "matrix: {dtypes: bfloat16}")).verdict == "broken"


def test_rounding_errors_alone_are_no_other_distribution(torch):
    from repromatrix.engine.comparison.generator import compare_generators
    from repromatrix.engine.live_calls.call_case import case_of_call
    from repromatrix.engine.sides.modes import read_modes

    def sampler(add_up, share=0.3):
        def program(x):
            dropped = torch.nn.functional.dropout(x, share)
            zero = add_up(dropped - dropped.mean(0))
            return zero, torch.cat([zero, dropped[0]])

        x = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
        return case_of_call(program, (x,), {}, read_modes()).sampler()

    eager = sampler(lambda centred: centred.sum(0))
    assert compare_generators(eager, sampler(lambda centred: centred[0] * 0), False)[1] == []
    assert compare_generators(eager, sampler(lambda centred: centred[0] * 0, 0.45), False)[1]


def test_a_transposed_convolution_may_add_up_in_16_bits_only_where_this_cpu_does(torch):
    from repromatrix.engine.live_calls.call_case import case_of_call
    from repromatrix.engine.numerics.compare import CompareOptions, compare
    from repromatrix.engine.numerics.precision import Precision
    from repromatrix.engine.sides.modes import read_modes

    generator = torch.Generator().manual_seed(0)
    x, kernel = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((8, 1, 9, 9), (1, 1, 3, 3))
    )

    def place_by_place(x, factor):
        out = x.new_zeros(8, 1, 11, 11)
        for row, column in itertools.product((2, 0, 1), repeat=2):
            out[..., row : row + 9, column : column + 9] += x * kernel[0, 0, row, column]
        return out * factor

    def faults(factor, **traits):
        case = case_of_call(lambda x: torch.conv_transpose2d(x, kernel), (x,), {}, read_modes())
        case.precision = Precision(**traits)
        compiled = case_of_call(place_by_place, (x, factor), {}, read_modes()).first
        return compare(case, compiled, CompareOptions()).faulty_outputs

    narrow = {"conv_sums": (torch.bfloat16,)}
    assert [faults(1), faults(1, **narrow), faults(1.02, **narrow)] == [1, 0, 1]
