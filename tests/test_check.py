"""`check`, in this process."""

import contextlib
import copy
import ctypes
import dataclasses
import random
import subprocess

import pytest
import repromatrix
from helpers import verdicts_of

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def x(torch):
    torch.manual_seed(0)
    return torch.randn(64, 32)


@pytest.fixture
def net(torch, x):
    nn = torch.nn
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))


def scaling(factor):
    return lambda graph, inputs: lambda *args: [y * factor for y in graph(*args)]


RELU_BUG = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}


def test_a_healthy_model_passes_and_a_miscompile_does_not(net, x):
    good, bad = (
        repromatrix.check(net, (x,), backward=True),
        repromatrix.check(net, (x,), options=RELU_BUG),
    )
    assert (good.verdict, bool(good), bad.verdict, bool(bad)) == (
        "rounding",
        True,
        "diverges",
        False,
    )
    assert 0 < good.resolution < 1e-3
    assert bad.severity == "large"
    assert [len(str(result).splitlines()) for result in (good, bad)] == [3, 3]
    with pytest.raises(dataclasses.FrozenInstanceError):
        bad.verdict = "identical"


@pytest.mark.parametrize("form", ["plain", "wrapped", "in_place", "forward"])
def test_the_callers_model_gradients_and_random_state_stay(torch, net, x, form):
    net.append(torch.nn.Dropout())
    net(x).sum().backward()
    program = torch.compile(net, backend="eager") if form == "wrapped" else net
    if form == "in_place":
        net.compile(backend="eager")
    if form == "forward":
        net.forward = torch.compile(net.forward, backend="eager")

    def state():
        return copy.deepcopy(
            [
                *net.state_dict().values(),
                *(p.grad for p in net.parameters()),
                torch.get_rng_state(),
                x,
            ]
        )

    before, drawn = state(), random.getstate()
    with torch.no_grad():
        assert (
            repromatrix.check(program, (x,), backward=True, backend="aot_eager").verdict
            == "identical"
        )
        assert repromatrix.check(net, (x,), candidate=program, backward=True).verdict == "identical"
        assert not torch.is_grad_enabled()
    assert all(map(torch.equal, before, state()))
    assert random.getstate() == drawn


def test_the_callers_compiled_code_is_neither_used_nor_lost_nor_added_to(torch, x):
    graphs = []

    def backend(graph, inputs):
        graphs.append([type(value).__name__ for value in inputs])
        return graph

    def f(x):
        return x.sin()

    def later(x):
        return x.cos()

    compiled = torch.compile(f, backend=backend)
    compiled(x)
    counters = copy.deepcopy(torch._dynamo.utils.counters)
    for rows in range(2, 14):  # More than dynamo's limit of recompiles.
        assert [repromatrix.check(g, (x[:rows],), backend=backend).verdict for g in (f, later)] == [
            "identical"
        ] * 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert repromatrix.check(later, (x,), backend="eager")
    assert torch._dynamo.utils.counters == counters
    compiled(x)
    torch.compile(later, backend=backend)(x)
    assert graphs == [["Tensor"]] * 26  # No size was taken to be dynamic.


def test_what_is_compiled_inside_the_program_is_eager_on_its_side(torch, x):
    inner = torch.compile(lambda x: x.sin(), backend=scaling(2))
    assert repromatrix.check(inner, (x,)).verdict == "diverges"
    assert (
        repromatrix.check(lambda x: inner(x) + 1, (x,), candidate=lambda x: inner(x) + 1).verdict
        == "diverges"
    )


def test_whatever_did_not_run_is_no_pass(torch, x):
    def refuse(graph, inputs):
        raise ValueError("no")

    assert repromatrix.check(lambda x: x + 1, (x,), disable=True).verdict == "uncompiled"
    assert repromatrix.check(lambda x: x + 1, (x,), backend=refuse).verdict == "crashes"
    assert repromatrix.check(lambda x: x @ x, (x,)).verdict == "broken"
    assert repromatrix.check(lambda x: x > 0, (x,), backward=True).verdict == "broken"
    numbers = (n for n in range(9))
    assert "it uses a generator" in repromatrix.check(lambda: next(numbers)).reason
    assert (
        "get their weights only in a first call"
        in repromatrix.check(torch.nn.LazyLinear(2), (x,)).reason
    )
    with pytest.raises(AssertionError, match="uncompiled"):
        repromatrix.assert_agrees(lambda x: x + 1, (x,), disable=True)


def test_a_fault_that_chaos_hides_is_found_in_float64(torch, x):
    def f(x):
        y = x.sigmoid() * (0.9000003 if torch.compiler.is_compiling() else 0.9)
        for _ in range(30):
            y = 3.9 * y * (1 - y)
        return y

    result = repromatrix.check(f, (x,), backend="eager")
    assert result.verdict == "diverges"
    assert "from a run in float64" in result.reason


def test_inductors_own_generator_is_tested_too(torch, x):
    result = repromatrix.check(lambda x: torch.nn.functional.dropout(x.sin()), (x,), backward=True)
    assert result
    assert (
        "like eager's over 32 runs, and the backward pass uses those of the forward pass"
        in result.reason
    )
    assert not torch._inductor.config.fallback_random


def online_softmax(x, block=8):
    top, total = x.new_full((len(x), 1), -float("inf")), x.new_zeros(len(x), 1)
    for part in x.split(block, 1):
        new = top.maximum(part.amax(1, keepdim=True))
        top, total = new, total * (top - new).exp() + (part - new).exp().sum(1, keepdim=True)
    return (x - top).exp() / total


def one_pass_variance(x):
    return (x + 100).square().mean(1) - (x + 100).mean(1).square()


def softmax(x):
    return x.softmax(1)


# By name: the reference, the candidate, the dtype, the verdict and a part of the reason.
REWRITES = {
    "order": (
        lambda x: x.sum(1),
        lambda x: sum(x.unbind(1)),
        "float32",
        "rounding",
        "the candidate",
    ),
    "online": (softmax, online_softmax, "float32", "rounding", "would have gone unnoticed"),
    "online_narrow": (softmax, online_softmax, "bfloat16", "rounding", "times the reference's"),
    "scaled": (
        softmax,
        lambda x: online_softmax(x) * 1.0001,
        "float32",
        "diverges",
        "may be a mistake",
    ),
    "scaled_narrow": (
        softmax,
        lambda x: online_softmax(x) * 1.01,
        "bfloat16",
        "diverges",
        "may be a mistake",
    ),
    "cancels": (
        lambda x: (x + 100).var(1, correction=0),
        one_pass_variance,
        "float32",
        "diverges",
        "less accurate alg",
    ),
    "half_inside": (
        softmax,
        lambda x: x.half().softmax(1).float(),
        "float32",
        "diverges",
        "times the reference",
    ),
    "exact_reference": (
        lambda x: x * 2,
        lambda x: x / 3 * 6,
        "float32",
        "rounding",
        "times one rounding of the result",
    ),
    "number": (
        lambda x: x.sum(),
        lambda x: x.numpy().sum(0).sum(),
        "float32",
        "rounding",
        "would have gone unnoticed",
    ),
    "other_draws": (
        lambda x: x.clone().normal_(),
        lambda x: x.repeat(2, 1).normal_()[64:],
        "float32",
        "inconclusive",
        "the reference.",
    ),
    "writes_its_input": (lambda x: x * 2, lambda x: x.mul_(2), "float32", "diverges", "args[0]"),
    "leaves_a_row": (
        lambda x: x * 2,
        lambda x: (x * 2).index_fill(0, x.new_zeros(1).long(), 0),
        "float32",
        "diverges",
        "[0, ",
    ),
    "arrays": (
        lambda x: {"eager": x + 1, "b": x * 2},
        lambda x: [x.numpy() + 1, x.numpy() * 2],
        "float32",
        "identical",
        "All 2",
    ),
    "paths_stay": (
        lambda x: {"eager": x + 1},
        lambda x: [x],
        "float32",
        "diverges",
        "out['eager']",
    ),
    "raises": (
        softmax,
        lambda x: x.softmax(5),
        "float32",
        "crashes",
        "the candidate raises IndexError",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_is_judged_by_the_references_rounding(torch, x, name):
    reference, candidate, dtype, verdict, reason = REWRITES[name]
    result = repromatrix.check(reference, (x.to(getattr(torch, dtype)),), candidate=candidate)
    assert result.verdict == verdict, result
    assert reason in result.reason


def test_a_rewrites_gradients_are_judged_for_the_tensors_that_both_have(torch, x):
    layer = torch.nn.Linear(32, 8)

    def fused(x, leak=0.0):
        return x @ (layer.weight + leak * (layer.weight - layer.weight.detach())).T + layer.bias

    assert repromatrix.check(layer, (x,), candidate=fused, backward=True)
    assert (
        repromatrix.check(layer, (x,), candidate=copy.deepcopy(layer), backward=True).verdict
        == "identical"
    )
    assert (
        "model.weight.grad"
        in repromatrix.check(layer, (x,), candidate=lambda x: fused(x, 1e-3), backward=True).reason
    )
    weight, bias = layer.weight.detach().T.clone(), layer.bias.detach().clone()
    own = repromatrix.check(
        layer, (x.requires_grad_(),), candidate=lambda x: x @ weight + bias, backward=True
    )
    assert "could not be compared: model.weight.grad" in own.reason


@pytest.mark.parametrize(("columns", "verdict"), [("n", "rounding"), ("n - 1", "diverges")])
def test_a_kernel_in_c(torch, x, tmp_path, columns, verdict):
    source = f"""extern "C" void rows(const float* x, float* out, int m, int n) {{
        for (int i = 0; i < m; i++) {{ out[i] = 0; for (int j = 0; j < {columns}; j++) out[i] += x[i * n + j]; }} }}"""
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "k.so"],
        input=source.encode(),
        check=True,
    )
    library = ctypes.CDLL(str(tmp_path / "k.so"))

    def kernel(x):
        assert x.dtype == torch.float32
        out = torch.empty(len(x))
        library.rows(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr()), *x.shape)
        return out

    assert repromatrix.check(lambda x: x.sum(1), (x,), candidate=kernel).verdict == verdict


@pytest.mark.parametrize(("function", "verdict"), [("Tanh", "rounding"), ("Erf", "diverges")])
def test_an_onnx_runtime_session(torch, x, function, verdict):
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 18]> net (float[64, 32] x, float[32, 16] w) => (float[64, 16] y)
        {{ h = MatMul(x, w)\n t = {function}(h)\n y = Softmax(t) }}"""
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    args = x, torch.randn(32, 16, requires_grad=True)
    result = repromatrix.check(lambda x, w: (x @ w).tanh().softmax(1), args, candidate=session)
    assert result.verdict == verdict, result
    with pytest.raises(RuntimeError, match="no bundle can be saved"):
        result.save("unused")


def test_an_aot_inductor_package(torch, net, x, tmp_path):
    exported = torch.export.export(net.eval(), (x,))
    path = torch._inductor.aoti_compile_and_package(
        exported, package_path=str(tmp_path / "net.pt2")
    )
    package = torch._inductor.aoti_load_package(path)
    assert repromatrix.check(net, (x,), candidate=package)
    net[3].bias.data += 1e-3
    assert repromatrix.check(net, (x,), candidate=package).verdict == "diverges"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"program": 3}, "program must be a module or a function, not this int"),
        ({"program": dict}, "not the class dict"),
        ({"args": "tensor"}, r"write \(x,\)"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"candidate": "net.pt2"}, "load it first"),
        ({"backward": "yes"}, "True or False"),
        ({"rtol": 1e-3}, "no rtol to choose"),
        ({"mod": "default"}, "unexpected argument 'mod'; torch.compile takes"),
        ({"mode": "fastest"}, "refuses these options"),
        ({"mode": "default", "candidate": abs}, "not called when a candidate is given"),
    ],
)
def test_a_wrong_argument(x, change, message):
    with pytest.raises(TypeError, match=message):
        repromatrix.check(**{"program": abs, "args": (x,), **change})


def test_a_users_text_stays_text_in_a_notebook(x):
    result = repromatrix.check(lambda x: {"<b>": x}, (x,), candidate=lambda x: x + 1)
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


def test_saved_calls_get_the_same_verdicts_in_the_matrix(torch, net, x, tmp_path):
    from IPython.core.interactiveshell import InteractiveShell

    scale = torch.rand(32)

    def function(x, *, shift):
        return (x * scale + shift).relu()

    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={"x": x})
    for cell in (
        "import torch\ndef act(x):\n    return x.relu()",
        "class Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        return act(super().forward(x))",
        "net = Net(32, 4)",
    ):
        shell.run_cell(cell, store_history=True).raise_error()
    sourceless = {"__name__": "__main__"}
    exec("def f(x):\n    return x.relu() * 2", sourceless)
    with torch._inductor.config.patch(RELU_BUG):
        results = {"function": repromatrix.check(function, (x,), {"shift": 1})}
    results["healthy"] = repromatrix.check(net, (x,), backward=True)
    results["notebook"] = repromatrix.check(shell.user_ns["net"], (x,), options=RELU_BUG)
    results["sourceless"] = repromatrix.check(sourceless["f"], (x,), options=RELU_BUG)
    net[0].weight.data.fill_(float("nan"))  # What is saved is the call as it was.
    saved = {name: result.save(tmp_path / name) for name, result in results.items()}
    assert "def act(x)" in (saved["notebook"] / "model.py").read_text()
    assert "def function(x" in (saved["function"] / "model.py").read_text()
    assert 'grad: "backward"' in (saved["healthy"] / "repro.yaml").read_text()
    found = verdicts_of(tmp_path, *saved.values(), release=torch.__version__.partition("+")[0])
    assert found == {name: result.verdict for name, result in results.items()}
    assert [result.verdict for result in results.values()] == [
        "diverges",
        "rounding",
        "diverges",
        "diverges",
    ]
    with pytest.raises(FileExistsError):
        results["healthy"].save(tmp_path)


def test_broken_replays_give_no_pass(torch, x, monkeypatch):
    from repromatrix.api import self_check
    from repromatrix.engine.numerics import noise

    self_check.failed_checks.cache_clear()
    monkeypatch.setattr(noise, "UNIT_VARIANCE", 1e4)
    try:
        result = repromatrix.check(softmax, (x,), candidate=lambda x: softmax(x) * 1.0001)
    finally:
        self_check.failed_checks.cache_clear()
    assert result.verdict == "inconclusive"
    assert "fails the replays check" in result.reason


def session_of(inputs, body):
    import onnx.parser
    import onnxruntime

    text = (
        f'<ir_version: 8, opset_import: ["" : 18]> net ({inputs}) => (float[64, '
        f"32] y) {{ y = {body} }}"
    )
    return onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())


@pytest.mark.parametrize(
    ("names", "body", "verdict"),
    [
        (["b", "a"], "Sub(a, b)", "identical"),
        (["b", "a"], "Sub(b, a)", "diverges"),
        (["first", "second", "third"], "Sub(first, third)", "identical"),
        (["first", "second"], "Sub(first, second)", "inconclusive"),
    ],
)
def test_a_session_is_fed_by_name_and_never_by_guess(torch, x, names, body, verdict):
    session = session_of(", ".join(f"float[64, 32] {name}" for name in names), body)
    result = repromatrix.check(
        lambda a, unused, b: a - b, (x,), {"b": x * 3, "unused": x + 1}, candidate=session
    )
    assert result.verdict == verdict, result


@pytest.mark.parametrize(
    ("draws", "factor", "verdict"),
    [(2, 1, "inconclusive"), (8, 1, "inconclusive"), (2, 1.02, "diverges"), (8, 1.02, "diverges")],
)
def test_draws_in_another_order_are_no_alarm_and_excuse_no_fault(torch, x, draws, factor, verdict):
    def f(x):
        noise = [torch.rand_like(x) for _ in range(draws)]
        if torch.compiler.is_compiling() and factor == 1:
            noise = noise[1:] + noise[:1]
        total = sum(one * (number + 1) for number, one in enumerate(noise))
        return x + total * (factor if torch.compiler.is_compiling() else 1)

    result = repromatrix.check(f, (x / 100,), backend="eager")
    assert result.verdict == verdict, result


@pytest.mark.parametrize(("fills", "verdict"), [(True, "diverges"), (False, "unstable")])
def test_new_memory_is_defined_in_deterministic_mode(torch, x, fills, verdict, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", fills)
    torch.use_deterministic_algorithms(True)
    try:
        result = repromatrix.check(
            torch.empty_like, (x,), candidate=lambda x: torch.full_like(x, 1234.5 + fills)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert result.verdict == verdict, result


@pytest.mark.parametrize("way", ["torch.save", "open", "caught"])
def test_a_program_that_writes_a_file_is_not_repeated(torch, x, tmp_path, way):
    (path := tmp_path / "best.pt").write_text("mine")

    def f(x):
        with contextlib.suppress(Exception if way == "caught" else ()):
            torch.save(x, path) if way == "torch.save" else path.write_text("changed")
        return x + 1

    result = repromatrix.check(f, (x,), backend="eager")
    assert (result.verdict, "it writes to a file" in result.reason, path.read_text()) == (
        "inconclusive",
        True,
        "mine",
    )


def test_an_exception_that_only_our_own_setting_causes_is_no_crash(torch, x):
    def drawing(x):
        noise = torch.rand_like(x)
        return (
            noise[99]
            if torch.compiler.is_compiling() and torch._inductor.config.fallback_random
            else noise
        )

    assert repromatrix.check(drawing, (x,), options={"fallback_random": True}).verdict == "crashes"
    result = repromatrix.check(drawing, (x,))
    assert (result.verdict, "raises with fallback_random" in result.reason) == (
        "inconclusive",
        True,
    )


def test_a_result_that_is_truly_zero_may_err_to_one_side(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.InstanceNorm2d(16))
    with torch.no_grad():
        assert repromatrix.check(model, (torch.zeros(16, 16, 16, 16),)).verdict != "diverges"
