"""`watch` in this process, and the pytest plugin in others."""

import ctypes
import logging
import re
import signal
import threading
import time

import pytest
import repromatrix
from helpers import ROOT, cells, run_python, verdicts_of

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]
RELU_BUG = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}


@pytest.fixture
def x(torch):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    return torch.randn(64, 32)


def verdicts(seen):
    return [result.verdict for result in seen.results]


def scaling(factor):
    return lambda graph, inputs: lambda *args: [y * factor for y in graph(*args)]


def train(torch, x, dropout):
    torch.manual_seed(1)
    nn = torch.nn
    net = nn.Sequential(
        nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 4)
    )
    optimizer, model = torch.optim.AdamW(net.parameters()), torch.compile(net)
    for _ in range(4):
        optimizer.zero_grad()
        model(x + torch.rand(1)).square().mean().backward()
        optimizer.step()
    return [*net.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize(("dropout", "verdict"), [(0.0, "rounding"), (0.2, "inconclusive")])
def test_a_job_gets_the_very_results_that_it_would_have(torch, x, dropout, verdict):
    """With dropout, a new compile stands in for the first call.

    The first bias's gradient is all rounding error.
    """
    with repromatrix.watch() as seen:
        watched = train(torch, x, dropout)
    assert all(map(torch.equal, watched, train(torch, x, dropout)))
    assert verdicts(seen) == ["rounding", *[verdict] * 3], seen.results


def test_what_was_compiled_before_is_judged_without_compiling_again_and_is_left_as_it_was(torch, x):
    inner = torch.compile(lambda x: x.cos(), backend="eager")

    def outer(x):
        y = inner(x)
        torch._dynamo.graph_break()
        return inner(y.sin())

    layer, other = torch.nn.Linear(32, 4), torch.nn.Linear(32, 2)
    other.compile(backend="eager")
    functions = [
        torch.compile(outer, backend=scaling(2)),
        torch.compile(layer, backend="eager"),
        other,
    ]
    results, code = [function(x) for function in functions], functions[0].__code__
    with torch._dynamo.config.patch(error_on_recompile=True):
        with repromatrix.watch() as seen:
            assert all(
                torch.equal(function(x), result)
                for function, result in zip(functions, results, strict=True)
            )
        functions[0](x)
    assert verdicts(seen)[:2] == ["diverges", "identical"]
    assert (seen.calls, functions[0].__code__) == (3, code)


def test_a_wrong_gradient_is_found_and_saved(torch, x, tmp_path):
    def f(x):
        return (x + torch.compiler.is_compiling() * 0.02 * (x - x.detach())).sin()

    compiled = torch.compile(f, backend="aot_eager")
    with repromatrix.watch(save=tmp_path / "first") as seen:
        for _ in range(2):
            compiled(x.requires_grad_()).sum().backward()
    assert verdicts(seen) == ["diverges"] * 2
    assert seen.results[0].place.startswith(
        "the backward pass of compiled call 1 (f, from test_watch.py:"
    )
    with pytest.raises(RuntimeError, match="only of the first call"):
        seen.results[1].save(tmp_path / "second")
    found = cells("first", "--torch", torch.__version__.partition("+")[0], cwd=tmp_path)["first"]
    assert (found["verdict"], "args[0].grad" in found["reason"]) == ("diverges", True)


def test_every_nth_call_from_each_line(torch, x):
    f, g = (
        torch.compile(function, backend="eager") for function in (lambda x: x + 1, lambda x: x * 2)
    )
    with repromatrix.watch(every=2) as seen:
        for _ in range(3):
            f(x)
            g(x)
    assert [int(re.search(r"\d+", result.place)[0]) for result in seen.results] == [1, 2, 5, 6]
    assert repr(seen) == "4 of 6 compiled calls judged, 4 identical"


def test_the_memory_limit_counts_copies_results_and_calls_that_await_backward(torch, x):
    size = x.nbytes
    f = torch.compile(lambda x: x.sin(), backend="eager")
    with repromatrix.watch(memory=size) as small:
        f(x)
    with repromatrix.watch(memory=20 * size) as results:
        torch.compile(lambda x: x.cos(), backend=scaling(2))(x)
    with repromatrix.watch(memory=9 * size) as pending:
        kept = [f(x.requires_grad_()) for _ in range(4)]
    assert verdicts(small) + verdicts(results) == ["inconclusive"] * 2
    assert "the memory limit" in small.results[0].reason
    assert verdicts(pending) == ["identical"] * (len(kept) - 1) + ["inconclusive"]


def test_a_call_that_ran_in_eager_is_no_pass(torch, x):
    with repromatrix.watch() as seen, torch.compiler.set_stance("force_eager"):
        torch.compile(lambda x: x + 1)(x)
    with repromatrix.watch() as empty:
        torch.compile(lambda x: x)(x)
    assert verdicts(seen) + verdicts(empty) == ["uncompiled"] * 2
    f = torch.compile(lambda x, text: x + len(text), backend="eager")
    with repromatrix.watch() as limited:
        for length in range(9):
            f(x, "a" * length)
    assert verdicts(limited) == ["identical"] * 8 + ["uncompiled"]


def test_gradients_that_cannot_be_followed_are_no_pass(torch, x):
    with repromatrix.watch() as seen, torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: x.sin(), backend="eager")(x.requires_grad_())
    assert verdicts(seen) == ["inconclusive"]


def test_a_machine_that_can_build_nothing_is_no_crash(torch, x, monkeypatch):
    def fail(*args, **kwargs):
        raise ImportError("the builder lacks a module")

    monkeypatch.setattr(torch._inductor.cpp_builder.CppBuilder, "__init__", fail)
    with repromatrix.watch() as seen, pytest.raises(Exception, match="lacks a module"):
        torch.compile(lambda x: x.sin() * 1.2345)(x)
    assert [*verdicts(seen), repromatrix.check(lambda x: x.cos() * 1.2345, (x,)).verdict] == [
        "error"
    ] * 2


def test_a_compile_context_that_a_framework_applies_itself_is_watched(torch, x):
    context = torch.compile(torch.nn.Tanh(), backend="eager").dynamo_ctx
    with repromatrix.watch() as seen:
        context(lambda x: x + torch.compiler.is_compiling())(x)
    assert verdicts(seen) == ["diverges"]


def test_a_numpy_scalar_may_come_back_as_an_array(torch, x):
    with repromatrix.watch() as seen:
        torch.compile(lambda array: array.max(), backend="eager")(x.numpy())
    assert verdicts(seen) == ["identical"]


def test_what_torch_compiles_for_itself_and_a_check_inside_are_not_the_jobs_calls(torch, x):
    with repromatrix.watch() as seen:
        torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        assert not repromatrix.check(lambda x: x + 1, (x,), backend=scaling(2))
        with repromatrix.watch() as inner:
            torch.compile(lambda x: x * 3, backend="eager")(x)
    assert (seen.calls, inner.calls) == (0, 1)


def test_a_call_that_a_copy_cannot_stand_for_raises_no_alarm(torch, x):
    address = x.data_ptr()
    is_original = torch.compiler.disable(lambda x: x.data_ptr() == address)
    with repromatrix.watch() as seen:
        torch.compile(lambda x: x.sin() + is_original(x), backend="eager")(x)
    assert verdicts(seen) == ["inconclusive"]


@pytest.mark.parametrize(
    ("copies_are_true", "verdict"), [(True, "diverges"), (False, "inconclusive")]
)
def test_uninitialised_memory_does_not_make_a_copy_untrue_or_excuse_one(
    torch, x, monkeypatch, copies_are_true, verdict
):
    """New memory holds the same bytes for every copy of the call, and other ones for the call
    itself.
    """
    address, perturb = x.data_ptr(), -6
    # Copies share what torch keeps.
    monkeypatch.setattr(torch, "mallopt", ctypes.CDLL(None).mallopt, raising=False)

    @torch.compiler.disable
    def allocate(x):
        is_original = x.data_ptr() == address
        mallopt = torch.mallopt
        mallopt(perturb, 0xC0 + is_original)
        fresh = torch.empty_like(x)
        mallopt(perturb, 0)
        return torch.cat([fresh, x + (is_original and not copies_are_true)])

    def f(x):
        return torch.cat([allocate(x), x + (torch.compiler.is_compiling() and copies_are_true)])

    with repromatrix.watch() as seen:
        torch.compile(f, backend="eager")(x)
    assert verdicts(seen) == [verdict], seen.results


def test_an_interrupt_leaves_the_jobs_variables_its_own(torch, x):
    log, original = [], []
    original.append(log)

    @torch.compiler.disable
    def wait():
        while threading.current_thread() is not threading.main_thread():
            time.sleep(0.01)

    def interrupt(*details):
        if log is not original[0]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt), repromatrix.watch():
            torch.compile(lambda x: (wait(), x + len(log)), backend="eager")(x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert log is original[0]


@pytest.mark.parametrize("wrong", [{"every": 0}, {"every": 1.5}, {"memory": "4G"}, {"save": 3}])
def test_a_wrong_argument(torch, wrong):
    with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
        repromatrix.watch(**wrong)


SUITE = f"""
import unittest
import pytest
import torch
from torch import compile

X = torch.linspace(-1, 1, 64)

@compile(options={RELU_BUG})
def wrong(x):
    return x.relu()

def test_healthy(request):
    assert compile(lambda x: x.exp() + len(request.fixturenames), backend="eager")(X).shape == X.shape

@pytest.mark.parametrize("name", ["a/b", "a.b"])
def test_wrong(name):
    assert wrong(X).shape == X.shape

@pytest.mark.repromatrix_known("issue 1")
def test_known():
    wrong(X)

@pytest.mark.repromatrix_known(reason="issue 2")
def test_mended():
    compile(torch.sin, backend="eager")(X)

@pytest.mark.xfail
@pytest.mark.parametrize("holds", [True, False])
def test_expected_to_fail(holds):
    assert wrong(X).numel() and holds

def test_expects_an_error():
    with pytest.raises(Exception):
        compile(lambda x: print(x), fullgraph=True)(X)

class Old(unittest.TestCase):
    scale = 2
    def test_method(self):
        self.assertEqual(compile(lambda x: wrong(x) * self.scale, options={RELU_BUG})(X).shape, X.shape)
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_unedited_suite(torch, tmp_path, workers):
    (tmp_path / "test_suite.py").write_text(SUITE)
    done = run_python(
        torch, tmp_path, "-m", "pytest", "--repromatrix", "--strict-markers", "-n", workers
    )
    assert "3 failed, 3 passed, 3 xfailed" in done.stdout, done.stdout + done.stderr
    assert (
        "9 of 9 compiled calls judged, in 9 tests: 1 crashes, 6 diverges, 2 identical"
        in done.stdout
    )
    assert "test_mended: marked repromatrix_known, but no call diverges" in done.stdout
    assert re.search(
        r"call 1 \(wrong, from test_suite.py:\d+\) diverges from eager: At index", done.stdout
    )
    saved = sorted((tmp_path / "repromatrix-bundles").iterdir())
    assert len(saved) == 3, done.stdout
    if workers == "0":
        found = verdicts_of(tmp_path, *saved, release=torch.__version__.partition("+")[0])
        assert list(found.values()) == ["diverges"] * 3


def test_unasked_the_plugin_does_nothing_and_imports_no_torch(torch, tmp_path):
    test = (
        "import sys, pytest\n@pytest.mark.repromatrix_known\ndef test():\n"
        "    assert 'torch' not in sys.modules\n"
    )
    (tmp_path / "test_suite.py").write_text(
        test + "    assert 'repromatrix.api.pytest_plugin' in sys.modules\n"
    )
    done = run_python(torch, tmp_path, "-m", "pytest", "--strict-markers")
    assert done.returncode == 0, done.stdout
    assert "judged" not in done.stdout


def test_the_python_in_the_manual_runs(torch, tmp_path):
    pages = [(ROOT / name).read_text() for name in ("README.md", "docs/library.md")]
    blocks = [block for page in pages for block in re.findall(r"(?ms)^```python\n(.*?)^```", page)]
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    done = run_python(torch, tmp_path, "examples.py")
    assert done.returncode == 0, done.stderr
    assert len(blocks) >= 4
    assert done.stdout.startswith("rounding: torch.compile of")
    assert done.stdout.endswith("2 of 20 compiled calls judged, 2 rounding\n")


def test_a_watched_job_writes_each_line_of_its_logs_once(torch, x, tmp_path):
    logger = logging.Logger("job")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "logged"))
    with (tmp_path / "printed").open("w") as file, repromatrix.watch() as seen:

        @torch.compiler.disable
        def report():
            logger.warning("step")
            print("step", file=file)

        torch.compile(
            lambda x: (report(), x / 3 if torch.compiler.is_compiling() else x * (1 / 3))[1],
            backend="eager",
        )(x)
    handler.close()
    assert verdicts(seen) == ["rounding"]
    assert [(tmp_path / name).read_text() for name in ("logged", "printed")] == ["step\n"] * 2


def test_neither_a_rerun_nor_a_skip_hides_a_divergence(torch, tmp_path):
    suite = """
import pytest, torch
attempts = []
wrong = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
def test_always():
    wrong(torch.ones(2))
def test_only_at_first():
    attempts.append(attempts or wrong(torch.ones(2)))
def test_then_skips():
    wrong(torch.ones(2))
    pytest.skip("for another reason")
"""
    (tmp_path / "test_suite.py").write_text(suite)
    done = run_python(torch, tmp_path, "-m", "pytest", "--repromatrix", "--reruns", "2")
    assert "3 failed, 6 rerun" in done.stdout, done.stdout + done.stderr
    assert "7 of 7 compiled calls judged, in 3 tests: 7 diverges" in done.stdout
    assert "test_then_skips: diverges" in done.stdout
    assert len(list((tmp_path / "repromatrix-bundles").iterdir())) == 3


def test_check_repairs_tritons_interpreter_and_then_leaves_it_as_it_was(torch, tmp_path):
    (tmp_path / "kernel.py").write_text("""
import os
os.environ["TRITON_INTERPRET"] = "1"
import repromatrix, torch, triton
import triton.language as tl
@triton.jit
def kernel(given, out, shift):
    x = tl.load(given + tl.arange(0, 256))
    tl.store(out + tl.arange(0, 256), x * x + shift)
def square(x, shift=0.5):
    kernel[(1,)](x, out := torch.empty_like(x), shift)
    return out
def outcome():
    try:
        return square(x).tolist()
    except Exception as error:
        return str(error)
x = torch.linspace(-2, 2, 256).bfloat16()
before = outcome()
for candidate in (square, lambda x: square(x, 0.6)):
    result = repromatrix.check(lambda x: x * x + 0.5, (x,), candidate=candidate)
    print(bool(result), result.verdict == "diverges")
print(repr(outcome()) == repr(before), repromatrix.check(torch.sin, (x,), backend="eager").verdict)
short = repromatrix.check(lambda x: x * x + 0.5, (x[:250].clone(),), candidate=square)
print("reads 6 elements past the end of given" in short.reason)
short.save("saved")
""")
    done = run_python(torch, tmp_path, "kernel.py")
    assert done.stdout.split() == ["True", "False", "False", "True", "True", "identical", "True"], (
        done.stdout + done.stderr
    )
    assert "@triton.jit\ndef kernel(" in (tmp_path / "saved/model.py").read_text()
    assert "TRITON_INTERPRET" not in (tmp_path / "saved/repro.yaml").read_text()
