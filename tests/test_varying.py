"""`check(..., vary=True)`, and what is seen of a hand-written candidate. All in this process."""

import copy
import ctypes
import random
import re
from dataclasses import replace

import pytest
import repromatrix
from helpers import verdicts_of
from repromatrix.core.evidence import Aggregate, Bounds, Element, Output
from repromatrix.core.variants import Change

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]
CACHE = {}


@pytest.fixture
def x(torch):
    torch.manual_seed(0)
    return torch.rand(4, 16)


def double(x):
    return x * 2


def whole_blocks(x):
    out = x.new_empty(x.shape)
    done = x.shape[1] // 8 * 8
    out[:, :done] = x[:, :done] * 2
    return out


def one_too_many(x):
    out = (x * 2).clone()
    if x.shape[1] % 16:
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 8)
    return out


def remembering(x):
    if x.shape not in CACHE:
        CACHE[x.shape] = x * 2
    return CACHE[x.shape]


def remembering_by_address(x):
    return CACHE.setdefault(x.data_ptr(), x * 2)


def halved_sum(x):
    total = x.new_zeros(len(x)).half()
    for column in x.unbind(1):
        total = total + column.half()
    return total.float()


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


def first_block_only(x):
    return x[:, :20].sum(1)


# By name: the reference, the candidate, whether the given input passes, and parts of the reason.
FAULTS = {
    "sign": (lambda x: x.relu(), lambda x: x + 0, True, ["It fails with values of both signs."]),
    "overflow": (
        lambda x: x.softmax(1),
        lambda x: x.exp() / x.exp().sum(1, keepdim=True),
        True,
        [
            "fails with values of both signs at about 100.",
            "passes with values of both signs at about 10.",
        ],
    ),
    "bound": (
        lambda x: x.sum(1),
        first_block_only,
        True,
        ["where x.shape[1] is 21 or more", "x.shape[1] = 20."],
    ),
    "tail": (
        double,
        whole_blocks,
        True,
        [
            "is not a multiple of 8",
            "leaves 4 of the 68 elements of the result unwritten, from index [0, 16]",
        ],
    ),
    "overrun": (
        double,
        one_too_many,
        True,
        ["writes 2 elements past the end of a float32 tensor of shape [4, 17]"],
    ),
    "layout": (double, as_if_contiguous, True, ["It fails with x transposed in memory."]),
    "memory": (double, remembering, True, ["a second call", "remembers a result"]),
    "address": (double, remembering_by_address, True, ["a second call", "remembers a result"]),
    "input": (
        double,
        lambda x: x.mul_(2),
        False,
        ["overwrites its input args[0]", "It also fails with"],
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_its_condition_is_named(x, name):
    reference, candidate, passes_as_given, parts = FAULTS[name]
    assert bool(repromatrix.check(reference, (x,), candidate=candidate)) == passes_as_given
    result = repromatrix.check(reference, (x,), candidate=candidate, vary=True)
    assert result.verdict == "diverges"
    assert [part for part in parts if part not in result.reason] == [], result.reason
    assert result.variants["failing"][0]["verdict"] == "diverges"


def test_a_narrow_accumulator_is_named_and_another_error_beside_it_is_not_blamed_on_it(x):
    def reason(candidate):
        return repromatrix.check(lambda x: x.sum(1), (x,), candidate=candidate).reason

    assert "adds up in a float16 accumulator" in reason(halved_sum)
    assert "accumulator" not in reason(lambda x: halved_sum(x[:, 4:]))


def test_what_infinity_makes_of_another_order_of_operations_is_no_failure(torch, x):
    def blend(x):
        a, b = x[:, :1], x[:, 1:]
        return a + (b - a) * 0.5 if torch.compiler.is_compiling() else a * 0.5 + b * 0.5

    result = repromatrix.check(
        lambda x: blend(x) + (torch.compiler.is_compiling() and len(x) > 9),
        (x,),
        backend="eager",
        vary=True,
    )
    assert result.variants["shown"] == "x.shape[0] = 10"


def test_an_index_beside_nan_and_a_result_better_than_eagers_are_no_failure(torch, x):
    def last_nan(x):
        index = x.argmax(1)
        return index + x.isnan().any() + (len(x) > 9) if torch.compiler.is_compiling() else index

    assert (
        repromatrix.check(last_nan, (x,), backend="eager", vary=True).variants["shown"]
        == "x.shape[0] = 10"
    )

    def quotient(x):
        exact = (x.float() // 0.37109375).to(x.dtype) + (len(x) > 9)
        return exact if torch.compiler.is_compiling() else x // torch.full_like(x, 0.37109375)

    found = repromatrix.check(quotient, (x.bfloat16(),), backend="eager", vary=True).variants
    assert (found["shown"], found["undecided"] > 0) == ("x.shape[0] = 10", True)


def test_a_refusal_is_listed_and_another_exception_is_a_crash(x):
    def careful(x):
        assert x.is_contiguous(), "x must be contiguous"
        return as_if_contiguous(x)

    result = repromatrix.assert_agrees(double, (x,), candidate=careful, vary=True)
    assert (result.variants["failed"], result.variants["finished"]) == (0, True)
    assert result.variants["tried"] > 100 > result.variants["refused"] > 0
    assert "such as x transposed in memory (AssertionError: x must be contiguous" in result.reason
    careless = repromatrix.check(
        double, (x,), candidate=lambda x: x.view(-1).view(x.shape) * 2, vary=True
    )
    assert (careless.verdict, careless.variants["shown"]) == ("crashes", "x transposed in memory")
    assert repromatrix.check(double, (x.T,), candidate=careful).verdict == "inconclusive"


def test_sizes_that_were_equal_become_unequal_and_tied_ones_stay_equal(torch):
    def square_only(a, b):
        return a @ b if a.shape[1] == b.shape[1] else a @ b + 1

    result = repromatrix.check(
        lambda a, b: a @ b, (torch.rand(8, 8), torch.rand(8, 8)), candidate=square_only, vary=True
    )
    assert result.variants["shown"] == "a.shape[1] = b.shape[0] = 9"


def test_indices_stay_in_range_and_other_integers_do_not(torch):
    def lookup(table, tokens, counts):
        return table[tokens + 0] * (counts > 0)

    args = torch.rand(9, 2), torch.tensor([8, 0, 3, 5, 1, 7]), torch.tensor([3, 1])

    def checked(table, tokens, counts):
        assert ((tokens >= 0) & (tokens < len(table))).all()
        return table[tokens] * (counts.abs() > 0)

    result = repromatrix.check(lookup, args, candidate=checked, vary=True)
    assert (result.variants["refused"], "in counts" in result.variants["shown"]) == (0, True)
    pinned = repromatrix.check(lookup, args, candidate=checked, vary=repromatrix.Vary(pin="counts"))
    assert (pinned.verdict, pinned.variants["refused"], pinned.variants["invalid"] < 60) == (
        "identical",
        0,
        True,
    )


def test_bounds_keep_a_kernel_within_its_domain(x):
    vary = repromatrix.Vary(bounds={"x": (0, 5)})
    assert repromatrix.check(lambda x: x.clamp(0, 5), (x,), candidate=lambda x: x + 0, vary=vary)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (lambda: "yes", "vary must be True, False or"),
        (
            lambda: repromatrix.Vary(pin=["y"]),
            'no tensor argument "y" to pin or to bound. Its tensors are x',
        ),
        (lambda: repromatrix.Vary(bounds={"x": (1, 0)}), "must be .lowest, highest."),
        (lambda: repromatrix.Vary(budget=0), "positive number of seconds"),
    ],
)
def test_a_wrong_request_is_a_type_error(x, vary, message):
    with pytest.raises(TypeError, match=message):
        repromatrix.check(double, (x,), vary=vary())


def test_one_seed_gives_one_result_and_the_caller_notices_nothing(torch, x):
    def reason(seed):
        return repromatrix.check(
            abs, (x,), candidate=lambda x: x + 0, vary=repromatrix.Vary(seed=seed)
        ).reason

    before = x.clone(), torch.get_rng_state(), random.getstate()
    assert reason(1) == reason(1) != reason(2)
    assert torch.equal(x, before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert random.getstate() == before[2]


def test_a_variant_of_values_compiles_nothing_and_runs_eager_once(torch, x, monkeypatch):
    # What torch keeps is shared with the copies of a call.
    monkeypatch.setattr(torch, "events", [], raising=False)

    def program(x):
        if not torch.compiler.is_compiling():
            torch.events.append("e")
        return x * 2

    def backend(graph, inputs):
        torch.events.append("c")
        return lambda x: [y + (x == 0).all() for y in graph(x)] if (x == 0).all() else graph(x)

    result = repromatrix.check(program, (x,), backend=backend, vary=True)
    assert result.variants["shown"] == "all zeros"
    # It compiles for the given input, and once for its variants.
    assert re.match("ece+ce{6}", "".join(torch.events))
    torch.events.clear()
    variants = repromatrix.check(
        program, (x,), candidate=double, vary=True, backward=False
    ).variants
    # The rest find the sizes.
    assert variants["tried"] < len(torch.events) < 1.3 * variants["tried"]


def test_a_compiled_part_of_a_candidate_is_still_compiled(torch, x):
    inner = torch.compile(
        double, backend=lambda graph, inputs: lambda *args: [y + 1 for y in graph(*args)]
    )
    result = repromatrix.check(double, (x,), candidate=lambda x: inner(x))
    assert result.verdict == "diverges"
    with pytest.raises(RuntimeError, match="a part of the candidate is compiled"):
        result.save("never")


def test_guard_bytes_never_make_a_right_candidate_fail(torch, x):
    assert (
        repromatrix.check(
            double, (x,), candidate=lambda x: torch.mul(x, 2, out=torch.empty(1))
        ).verdict
        == "identical"
    )


MODULE = """
import torch

class Reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x)

class Kernel(Reference):
    def forward(self, x):
        return torch.nn.functional.layer_norm(x, (16,), self.norm.weight)

class Folded(Reference):
    def __init__(self):
        super().__init__()
        self.twice = self.norm.weight.detach() * 2

    def forward(self, x):
        return torch.nn.functional.layer_norm(x, (16,), self.twice / 2, self.norm.bias)

def stale(x):
    return x + 1 if torch.compiler.is_compiling() and x.dtype == torch.uint8 else x + 0
"""


def test_the_variant_that_fails_is_saved_with_its_candidate(torch, x, tmp_path, monkeypatch):
    (tmp_path / "own_kernels.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("own_kernels")
    model = module.Reference()
    weights = copy.deepcopy(model.state_dict())

    result = repromatrix.check(model, (x,), candidate=module.Kernel(), vary=True)
    assert result.variants["shown"] == "random parameters in place of zeros and ones"
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    result.save(tmp_path / "kernel")
    folded = repromatrix.check(model, (x,), candidate=module.Folded(), vary=True)
    assert folded and "parameters" not in folded.variants["kinds"]
    folded.save(tmp_path / "folded")
    compiled = repromatrix.check(module.stale, (x,), backend="eager", vary=True)
    assert (
        "It fails with dtype uint8. It passes with dtype int8; with dtype int32." in compiled.reason
    )
    compiled.save(tmp_path / "compiled")

    found = verdicts_of(tmp_path, "kernel", "folded", "compiled", vary=False)
    assert found == {"kernel": "diverges", "folded": "identical", "compiled": "diverges"}


def test_a_view_of_an_input_and_a_copy_of_it_agree_over_two_calls(x):
    sides = {"program": lambda x: x[1:], "candidate": lambda x: x[1:].clone(), "args": (x,)}
    assert repromatrix.check(**sides, vary=True).verdict == "identical"


def test_an_operand_that_a_gpu_would_assert_on_never_reaches_it(torch, monkeypatch):
    from repromatrix.engine.numerics.rules import asserting as assertions

    monkeypatch.setattr(assertions, "is_on_gpu", lambda value: True)
    outside = torch.tensor([2.0, 0.5])
    monkeypatch.setattr(
        assertions, "on_cpu", lambda value: outside if isinstance(value, torch.Tensor) else value
    )
    # Like a GPU, it raises nothing as the operator is called.
    unchecked = torch.empty(2, device="meta")
    torch.nn.functional.binary_cross_entropy(unchecked, unchecked)
    with assertions.TryOnCpuFirst(), pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.nn.functional.binary_cross_entropy(unchecked, unchecked)


def test_a_program_that_draws_other_random_numbers_is_not_varied(torch, x):
    def dropping(x):
        if torch.compiler.is_compiling():
            return x * (torch.rand(2, *x.shape)[1] > 0.5)
        return x * (torch.rand(x.shape) > 0.5)

    result = repromatrix.check(dropping, (x,), backend="aot_eager", backward=True, vary=True)
    assert (result.verdict, result.variants) == ("inconclusive", None)


@pytest.mark.parametrize(
    "make",
    [
        lambda torch: torch.rand(3).to(torch.float8_e4m3fn),
        lambda torch: torch.rand(6, dtype=torch.complex64).conj(),
        lambda torch: torch.rand(3) > 0.5,
        lambda torch: torch.arange(6).to(torch.uint16),
        lambda torch: torch.tensor(2.0),
        lambda torch: torch.rand(0, 2),
        lambda torch: torch.rand(1).expand(6),
        lambda torch: torch.eye(2).to_sparse(),
        lambda torch: {"a": [torch.nn.Parameter(torch.rand(2)), None], 3: "text"},
        lambda torch: 7,
    ],
)
def test_every_kind_of_argument_can_be_varied_or_is_left_alone(torch, make):
    result = repromatrix.check(
        lambda x: [x, 1], (make(torch),), candidate=lambda x: [x, 1], vary=True
    )
    assert (result.verdict, result.variants["undecided"]) == ("identical", 0), result


def test_the_operands_of_an_unchecked_index_stay_as_they_are(torch, x):
    def lookup(x, mask, index):
        return torch.ops.aten._unsafe_masked_index(x, mask, [index], 0)

    def checked(x, mask, index):
        return x[index * mask[:, 0]] * mask

    index = torch.tensor([9, 0, 8, 3, 1, 7])
    result = repromatrix.check(
        lookup, (x, (index < 4)[:, None], index), candidate=checked, vary=True
    )
    assert result.verdict == "identical"


@pytest.mark.parametrize(
    ("compiled", "is_slight"), [("2e-4", True), ("1e-2", False), ("nan", False)]
)
def test_equal_values_may_take_a_result_that_is_truly_zero_a_little_beyond_its_bound(
    torch, compiled, is_slight
):
    from repromatrix.engine.varying.validity import is_only_one_sided

    bounds = Bounds(
        1, 0, 1e-4, 1e-4, 1e-4, None, Element([0], "1e-6", compiled, "0", 1e-4), vanishes=True
    )
    fault = Output(0, "out", "output", True, False, None, None, None, bounds=bounds)
    assert is_only_one_sided(Change(values="equal"), fault) == is_slight
    assert not is_only_one_sided(Change(values="signed"), fault)
    for test, is_excused in (("offset", True), ("rms", False)):
        whole = replace(
            fault, bounds=replace(bounds, unexplained=0, aggregate=Aggregate(test, 2.0, 1.0))
        )
        assert is_only_one_sided(Change(values="positive", scale=1e-8), whole) == is_excused
