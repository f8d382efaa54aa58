"""A hand-written candidate in this process: its gradients, its refusals, its declarations and each
of its failures.
"""

import ctypes
import gc

import pytest
import repromatrix
from helpers import verdicts_of

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def x(torch):
    torch.manual_seed(0)
    return torch.rand(4, 16)


def kinds_of(result):
    return [limitation["kind"] for limitation in result.limitations]


def multiplying(torch, backward):
    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            context.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, *context.saved_tensors)

    return lambda x, y: Multiply.apply(x, y)


def refusing(gradient, x, y):
    raise ValueError("The width must be a multiple of 128.")


def unimplemented(gradient, x, y):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("backward", "verdict", "words"),
    [
        (lambda gradient, x, y: (gradient * y, gradient * x), "identical", "All 3 results"),
        (lambda gradient, x, y: (gradient * y, gradient * y), "diverges", "args[1].grad"),
        (lambda gradient, x, y: (gradient * y, None), "identical", "does not give args[1].grad"),
        (lambda gradient, x, y: (gradient @ y, None), "crashes", "cannot be multiplied"),
        (refusing, "identical", "Gradients could not be compared. The candidate refuses"),
        (unimplemented, "identical", "has no backward pass"),
    ],
)
def test_gradients_are_compared_where_the_candidate_has_them(torch, x, backward, verdict, words):
    result = repromatrix.check(torch.mul, (x, x + 1), candidate=multiplying(torch, backward))
    assert (result.verdict, words in result.reason) == (verdict, True), result
    assert not x.requires_grad


def test_a_gradient_that_the_user_wants_is_owed_unless_gradients_are_switched_off(torch, x):
    sides = {
        "program": torch.mul,
        "candidate": multiplying(torch, lambda gradient, x, y: (gradient * y, None)),
    }
    args = x, (x + 1).requires_grad_()
    assert repromatrix.check(args=args, **sides).verdict == "diverges"
    assert repromatrix.check(args=args, backward=False, **sides).verdict == "identical"


def copied_by_hand(x):
    out = x.new_empty(x.shape)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return x + out


def overwritten_by_hand(x):
    out = x * 1
    ctypes.memmove(out.data_ptr(), (doubled := x * 2).data_ptr(), doubled.nbytes)
    return out


def through_numpy(x):
    return x + x.new_tensor(x.detach().numpy())


@pytest.mark.parametrize("candidate", [copied_by_hand, overwritten_by_hand, through_numpy])
def test_a_kernel_that_autograd_cannot_see_is_forward_only(x, candidate):
    result = repromatrix.check(lambda x: x * 2, (x.requires_grad_(),), candidate=candidate)
    assert (result.verdict, kinds_of(result)) == ("identical", ["gradients"]), result


def test_a_rewrite_in_torch_has_gradients_too(x):
    assert (
        repromatrix.check(lambda x: x * 2, (x,), candidate=lambda x: x + x.detach()).verdict
        == "diverges"
    )


@pytest.mark.parametrize(("slope", "verdict"), [(1.0, "identical"), (1.1, "diverges")])
def test_at_a_kink_either_gradient_is_right(torch, x, slope, verdict):
    def relu(x):
        return torch.where(x >= 0, x.detach() + slope * (x - x.detach()), 0.0)

    x[0, :3] = 0
    result = repromatrix.check(torch.relu, (x,), candidate=relu)
    assert (result.verdict, kinds_of(result)) == (verdict, ["gradients"])


def checking(x):
    if not x.is_contiguous():
        raise RuntimeError("x must be contiguous")
    return x * 2


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [(checking, "inconclusive"), (lambda x: x.view(-1).view(x.shape) * 2, "crashes")],
)
def test_a_runtime_error_of_its_own_is_a_refusal(x, candidate, verdict):
    assert repromatrix.check(lambda x: x * 2, (x.T,), candidate=candidate).verdict == verdict


def test_the_guard_frees_what_the_candidate_has_freed_and_still_sees_a_write_beyond_it(torch):
    from repromatrix.engine.live_calls.guard import Guard

    with Guard() as guard:
        for step in range(20):
            scratch = torch.empty(1000)
            if step == 3:
                ctypes.memset(scratch.data_ptr() + scratch.nbytes, 0, 4)
    gc.collect()
    assert len(guard.memories) <= 2
    assert guard.overrun().startswith("writes 1 element past the end")


def add(x, y):
    return x + y


def careless_add(x, y):
    """It takes both as contiguous and of one shape, and overflows."""
    if x.shape != y.shape:
        return x + y.flatten()[0]
    x = x.flatten().view(x.shape) if x.stride(-1) == 0 or not x.numel() else x
    total = x + (y if y.is_contiguous() else y.flip(-1))
    return total.where(total.abs() < 1e20, 0.0)


def test_the_search_reports_each_kind_of_failure_and_a_declaration_leaves_one_out(x):
    def changes(**declared):
        sides = {"program": add, "candidate": careless_add, "args": (x, x + 1), "backward": False}
        result = repromatrix.check(**sides, vary=True, declared=declared)
        assert ("declare them `contiguous` and `unbroadcast`" in result.reason) == (not declared)
        return sorted(one["change"] for one in result.variants["failing"])

    overflow, *others = sorted(changes(), key=lambda change: "1e" not in change)
    assert "at about 1e2" in overflow
    assert [("shape" in change, "transposed" in change) for change in others] == [
        (True, False),
        (False, True),
    ]
    assert changes(contiguous=True, unbroadcast=True) == [overflow]


MODULE = "def double(x):\n    return x * 2\n\ndef double_in_place(x):\n    return x.mul_(2)\n"


def test_a_kernel_can_be_declared_to_work_in_place(x, tmp_path, monkeypatch):
    (tmp_path / "in_place.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("in_place")
    sides = {"program": module.double, "candidate": module.double_in_place, "args": (x,)}
    assert "declare that argument `in_place`" in repromatrix.check(**sides).reason

    result = repromatrix.check(
        **sides, declared={"in_place": ["x"]}, vary=repromatrix.Vary(budget=300)
    )
    assert (result.verdict, result.limitations) == ("identical", [])
    result.save(tmp_path / "saved")
    assert verdicts_of(tmp_path, "saved", vary=False) == {"saved": "identical"}


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        (["x"], "must be a dict"),
        ({"inplace": ["x"]}, "its keys are in_place, contiguous and unbroadcast"),
        ({"in_place": True}, "must be the names of arguments"),
        ({"contiguous": "yes"}, "must be True or False"),
        ({"in_place": "z"}, 'no tensor argument "z" to declare in place. Its tensors are x and y'),
    ],
)
def test_a_wrong_declaration_is_named(x, declared, words):
    with pytest.raises(TypeError, match=words):
        repromatrix.check(add, (x, x), candidate=add, declared=declared)


def test_a_weighted_mean_of_nothing_may_be_nan(torch, x):
    def divided_last(x):
        weights = (x - x.amax(1, keepdim=True)).exp() if x.shape[1] else x
        return (weights * x.tanh()).sum(1) / weights.sum(1)

    sides = {
        "program": lambda x: (x.softmax(1) * x.tanh()).sum(1),
        "candidate": divided_last,
        "backward": False,
    }
    result = repromatrix.check(args=(x,), vary=True, **sides)
    assert result and result.variants["undecided"], result


def test_a_condition_agrees_with_every_size_that_was_tried(torch):
    def wrong_for_most_widths(x):
        width = x.shape[1]
        return x * (2 if width & (width - 1) == 0 or width == 5 else 3)

    result = repromatrix.check(
        lambda x: x * 2, (torch.rand(2, 64),), candidate=wrong_for_most_widths, vary=True
    )
    assert result.verdict == "diverges"
    assert "power of two" not in result.reason


def test_the_variants_of_a_large_input_are_made_from_a_smaller_one(torch):
    sizes = []

    def magnitude(x):
        sizes.append(x.numel())
        return x + 0

    result = repromatrix.check(
        torch.abs, (torch.rand(512, 1024),), candidate=magnitude, vary=True, backward=False
    )
    assert result.variants["shown"].startswith("values of both signs, cut to ")
