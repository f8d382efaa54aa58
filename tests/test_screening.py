"""Large results, which are worked through in blocks and followed only in part."""

import dataclasses
from unittest import mock

import pytest
from measuring import measured
from repromatrix.core.evidence import Tolerance
from repromatrix.core.judge import judge

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch")]

# 2,048 by 256 results. Compiled computes the same thing in another way, and then spoils it.
LARGE = """
def f(x):
    column, row = x.flatten()[:, None], torch.linspace(0.5, 1.5, 256, dtype=x.dtype)
    y = 1 / (1 + (-column.float() * row).exp()) if compiling() else (column * row).sigmoid()
    y = y.to(x.dtype)
    {both}
    if compiling():
        {fault}
    return y
"""
BFLOAT16 = "matrix: {dtypes: [bfloat16]}"
UNEVEN = "y = y * torch.where(torch.arange(2048) == 700, 1.0, 2.0**-20).to(y)[:, None]"


def large(fault="pass", both="pass", meta=""):
    """Also says whether every element had to be followed."""
    from repromatrix.engine.numerics.difference import Difference

    real = Difference.follow_every_element
    with mock.patch.object(
        Difference, "follow_every_element", autospec=True, side_effect=real
    ) as followed:
        evidence = measured(LARGE.format(fault=fault, both=both), meta)
    return judge(evidence), evidence.outputs[0], followed.called


@pytest.mark.parametrize(
    "both",
    ["pass", UNEVEN, "y[:, ::3] = -torch.inf", "y[::2] = torch.finfo().min", "y[5] = torch.nan"],
)
def test_rounding_is_cleared_without_following_every_element(both):
    found, _, followed = large(both=both)
    assert (found.verdict, followed) == ("rounding", False)
    assert 0 < found.resolution < 1e-4


@pytest.mark.parametrize("fault", ["+= 2e-5", "= torch.nan", "= torch.inf"])
def test_one_wrong_element_is_found_and_named(fault):
    found, output, _ = large(f"y[1999, 77] {fault}")
    assert (found.verdict, output.bounds.unexplained, output.bounds.worst.index) == (
        "diverges",
        1,
        [1999, 77],
    )


def test_a_scaling_of_the_few_elements_that_hold_the_norm_is_found_by_the_sums():
    assert large(both=UNEVEN, meta=BFLOAT16)[0].verdict == "rounding"
    found, output, followed = large("y[700] *= 1.015", UNEVEN, BFLOAT16)
    assert (found.verdict, bool(output.bounds.aggregate), followed) == ("diverges", True, False)


def test_where_most_is_wrong_the_count_is_estimated_and_the_worst_element_is_not():
    found, output, followed = large("y[:1024] += 1e-3; y[1500, 3] += 0.5")
    assert (found.verdict, found.severity, followed) == ("diverges", "large", False)
    assert output.bounds.unexplained == pytest.approx(1024 * 256, rel=0.05)
    assert output.bounds.worst.index == [1500, 3]
    assert "in about 2" in found.reason


def test_the_tail_of_a_loud_elements_noise_excuses_nothing_in_a_quiet_one(torch):
    from repromatrix.engine.numerics.envelope import Envelope

    def settled(stray):
        """In the last replay the loud element goes that many of its deviations astray."""
        sizes, eager = (
            torch.tensor([1e-2, 1e-6], dtype=torch.float64),
            torch.ones(2, dtype=torch.float64),
        )
        compiled = eager + torch.tensor([0, 1e-2])
        envelope = Envelope(eager, compiled, None, torch.float32, torch.zeros(2, dtype=torch.bool))
        for step in [[1, 1], [-1, -1]] * 4 + [[stray, 0]]:
            envelope.add(eager + sizes * torch.tensor(step), 1)
        return envelope.assess().settled

    assert [settled(stray) for stray in (1, 8, 50)] == [False, False, True]


def test_a_result_that_is_all_nan_diverges():
    assert large("y = y * torch.nan")[0].verdict == "diverges"


def test_rare_flips_among_many_elements_are_rounding():
    assert large(both="y = (y * 4096).floor()")[0].verdict == "rounding"


def test_blocks_give_the_figures_of_the_whole(torch):
    from repromatrix.engine.numerics import answer, blocks, measure
    from repromatrix.engine.numerics.envelope import Envelope, finite_rms
    from repromatrix.engine.numerics.observe import Observation
    from repromatrix.engine.numerics.screening import Sums

    reference, noise = (
        torch.randn(2, blocks.LARGE + 1001, generator=torch.Generator().manual_seed(0)).double() + 3
    )
    eager, compiled = reference.float(), (reference * 1.001 + noise / 100).float()
    eager[5], eager[-1], compiled[200_000], compiled[9] = (
        torch.inf,
        torch.finfo().min,
        torch.nan,
        -torch.inf,
    )
    compiled[-1] = eager[-1]

    def figures():
        brief = answer.summarise(Observation({(0, "out"): compiled[:-1]}))
        found = dataclasses.astuple(
            measure.differences(eager, compiled, reference, Tolerance(0.01, 0))
        )
        return [
            int(brief.form[:7], 16),
            brief.norm,
            *brief.sketch,
            finite_rms(eager),
            *found[:7],
            *found[7],
            *found[8],
            *found[9:],
        ]

    in_blocks = figures()
    with mock.patch.object(blocks, "LARGE", 1 << 30):
        assert in_blocks == pytest.approx(figures(), rel=1e-9)
    nothing = torch.zeros_like(eager, dtype=torch.bool)
    whole = dataclasses.astuple(
        Envelope(eager.double(), compiled.double(), reference, eager.dtype, nothing).whole
    )
    summed = dataclasses.astuple(Sums(eager, compiled, reference).whole)
    assert [*summed[:5], *summed[5], *summed[6]] == pytest.approx(
        [*whole[:5], *whole[5], *whole[6]], 1e-6, 1e-13
    )


@pytest.mark.parametrize(("seed", "alike"), [(0, True), (1, False)])
@pytest.mark.parametrize("name", ["exp", "mm"])
def test_blocks_err_alike_by_value_and_apart_by_position(torch, name, seed, alike):
    from repromatrix.engine.numerics.blocks import BLOCK
    from repromatrix.engine.numerics.noise import Noise
    from repromatrix.engine.numerics.precision import Precision
    from repromatrix.engine.numerics.replay import Replay

    row, column = torch.rand(1, BLOCK, generator=torch.Generator().manual_seed(0)), torch.ones(2, 1)
    rows = row.repeat(2, 1)
    with (
        Replay(Noise(seed, 1), Precision()) as mode,
        mock.patch.object(mode, "arguments", lambda call, *_: call.bound),
    ):
        result = rows.exp() if name == "exp" else column @ row
    exact = rows.exp() if name == "exp" else rows
    assert torch.equal(*result) == alike
    assert 1e-8 < ((result - exact) / exact).std() < 3e-7


def test_memory_that_is_filled_at_once_is_not_uninitialised(torch):
    from repromatrix.engine.numerics.facts import ProgramFacts
    from repromatrix.engine.numerics.noise import Noise
    from repromatrix.engine.numerics.precision import Precision
    from repromatrix.engine.numerics.replay import Replay

    def undefined(program):
        with Replay(Noise(0, 1), Precision(), facts := ProgramFacts()):
            program(torch.ones(4))
        return list(facts.undefined)

    assert not undefined(torch.nn.functional.dropout)
    for program in (
        lambda x: torch.empty_like(x)[:2].zero_(),
        lambda x: torch.empty_like(x).add_(1),
        lambda x: (torch.empty_like(x), x.zero_()),
        lambda x: (torch.empty_like(x), torch.empty_like(x).zero_()),
    ):
        assert undefined(program) == ["empty_like: uninitialised memory"]


@pytest.mark.parametrize(
    ("code", "kept"), [("pass", True), ("self.seen = self.seen or x.dtype == torch.float64", False)]
)
def test_a_model_outlives_its_float64_run_only_if_that_left_no_trace(torch, tmp_path, code, kept):
    from helpers import write_bundle
    from repromatrix.core.jobs import ProgramSpec
    from repromatrix.engine.bundles.bundle_case import BundleCase
    from repromatrix.engine.bundles.program import Program
    from repromatrix.engine.numerics.observe import unsteady_keys

    model = f"""
class Net(nn.Linear):
    seen = False
    def forward(self, x):
        {code}
        return super().forward(x)
f = Net(32, 8)
f.seen = False
"""
    side = BundleCase(Program(ProgramSpec(str(write_bundle(tmp_path, model)))))
    side.run_twice()
    first, instance = side.first, side.instance()
    assert side.reference(first.values, None).values[0, "out"].dtype == torch.float64
    assert (side.instance() is instance) == kept
    assert not unsteady_keys(first, side.plain())
