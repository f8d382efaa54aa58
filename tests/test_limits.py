"""Where one comparison is not enough: replays that fail, and errors that compound over steps."""

import pytest
from cases import CASES, IN_WORKERS, STEP, TRAIN
from measuring import measured
from repromatrix.core.judge import judge

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch")]
FAULTY = [name for name, case in CASES.items() if case[2] == "diverges" and name not in IN_WORKERS]


@pytest.mark.parametrize(
    "broken", [["Replay"], ["Replay", "Widen"]], ids=["replays", "float64 too"]
)
@pytest.mark.slow
def test_with_the_replays_broken_no_fault_passes(monkeypatch, broken):
    from repromatrix.engine.numerics import reference, replay

    for name in broken:
        monkeypatch.setattr(
            getattr(replay if name == "Replay" else reference, name), "dispatch", None
        )
    found = {name: judge(measured.__wrapped__(*CASES[name][:2])).verdict for name in FAULTY}
    assert {
        name: verdict
        for name, verdict in found.items()
        if verdict not in ("diverges", "inconclusive")
    } == {}
    assert (
        "the effect of rounding could not be measured"
        in judge(measured.__wrapped__(*CASES["zero_but_for_rounding"][:2])).reason
    )


@pytest.mark.slow
def test_a_training_run_is_judged_step_by_step_and_has_its_loss_curves():
    healthy, faulty = (measured(TRAIN.format(fault), "grad: enabled", 8) for fault in (0, 0.02))
    assert (judge(healthy).verdict, judge(healthy).resolution < 1e-4) == ("rounding", True)
    assert "model.net[0].weight at step 0 is" in judge(faulty).reason
    for evidence, leaves in ((healthy, False), (faulty, True)):
        losses = evidence.compared.losses
        assert (losses.free, len(losses.eager)) == (True, 8)
        assert (
            any(
                abs(c - e) > band
                for e, c, band in zip(losses.eager, losses.compiled, losses.band, strict=True)
            )
            == leaves
        )


def test_adam_with_a_tensor_for_its_rate_rounds_its_bias_correction_too():
    code = STEP.format(1).replace("lr=0.01", "lr=torch.tensor(0.01)")
    assert judge(measured(code, "grad: enabled", 3)).verdict == "rounding"


@pytest.mark.parametrize(("gain", "verdict"), [(1, "inconclusive"), (1.1, "diverges")])
def test_a_step_that_backward_works_out_again_from_a_rounded_value_is_no_alarm(gain, verdict):
    code = f"""
    def logits(total):
        return (total * 7).round() / 7 + total
    class Recomputes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            total = x.float().square().cumsum(1) / 4
            ctx.save_for_backward(x, total.to(x), logits(total).logsumexp(1, keepdim=True))
            return logits(total).softmax(1).to(x)
        @staticmethod
        def backward(ctx, gradient):
            x, total, normaliser = ctx.saved_tensors
            share = (logits(total.float()) - normaliser).exp()
            inner = share * (gradient - (gradient * share).sum(1, keepdim=True))
            return (inner.flip(1).cumsum(1).flip(1) * x / 2 * {gain}).to(x)
    w = torch.randn(64, 32, requires_grad=True)
    f = lambda x: Recomputes.apply(w) if compiling() else logits(w.square().cumsum(1) / 4).softmax(1)
    """
    found = judge(measured(code, "grad: backward\nmatrix: {dtypes: float16}"))
    assert found.verdict == verdict, found.reason
    assert ("may have computed round again" in found.reason) == (gain == 1)
