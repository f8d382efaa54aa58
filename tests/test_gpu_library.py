"""`check` and `watch` beside a stand-in for torch.cuda, which keeps generators, captures graphs and
can be lost.
"""

import contextlib
import types

import pytest
import repromatrix
from helpers import NEW, cells, write_bundle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def x(torch):
    torch.compiler.reset()
    return torch.randn(8, 4)


@pytest.fixture
def gpu(torch, monkeypatch):
    state = types.SimpleNamespace(
        is_capturing=False, error=None, generators=[torch.zeros(1), torch.zeros(1)]
    )

    def require_context():
        if state.error:
            raise RuntimeError(state.error)

    def synchronize():
        if state.is_capturing:
            state.error = "operation not permitted when stream is capturing"
        require_context()

    def set_generators(states):
        require_context()
        state.generators = list(states)

    functions = {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "device": type("device", (contextlib.nullcontext,), {}),
        "is_current_stream_capturing": lambda: state.is_capturing,
        "synchronize": lambda: synchronize(),
        "get_rng_state": lambda: state.generators[0],
        "get_rng_state_all": lambda: list(state.generators),
        "set_rng_state_all": set_generators,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    return state


def then(effect):
    """A backend whose compiled code hands its results to this function."""
    return lambda graph, inputs, **options: lambda *args: [effect(y) for y in graph(*args)]


def losing(gpu):
    """As on a GPU, the error surfaces only later."""
    return then(lambda y: setattr(gpu, "error", ILLEGAL_ACCESS) or y)


def test_a_draw_on_any_card_counts(gpu):
    from repromatrix.engine.live_calls.call_case import generators

    before = generators()
    gpu.generators[1] = gpu.generators[1] + 1
    assert generators() != before


def test_nothing_waits_for_the_gpu_while_a_graph_is_captured(torch, gpu, x):
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    compiled(x)
    gpu.is_capturing = True
    with repromatrix.watch() as seen:
        assert torch.equal(compiled(x), x.sin())
    for result in (*seen.results, repromatrix.check(torch.sin, (x,), backend="eager")):
        assert (result.verdict, "CUDA graph is being captured" in result.reason) == (
            "inconclusive",
            True,
        )
    assert (len(seen.results), gpu.error) == (1, None)


@pytest.mark.parametrize("as_candidate", [False, True])
@pytest.mark.parametrize(("gain", "verdict"), [(1, "identical"), (2, "diverges")])
def test_a_cuda_graph_is_called_until_it_is_replayed(torch, gpu, x, gain, verdict, as_candidate):
    model = torch.nn.BatchNorm1d(4)
    weights = []

    def backend(graph, inputs, **options):
        def run(*args):
            weights.append(next(arg for arg in args if arg.requires_grad))
            is_replay = sum(weight is weights[-1] for weight in weights) == 3
            return [y * (gain if is_replay else 1) for y in graph(*args)]

        return run

    options = {"backend": backend, "mode": "reduce-overhead"}
    given = {"candidate": torch.compile(model, **options)} if as_candidate else options
    assert (result := repromatrix.check(model, (x,), backward=True, **given)).verdict == verdict, (
        result
    )


def test_an_illegal_access_under_check_is_a_crash(torch, gpu, x):
    result = repromatrix.check(lambda x: x.sin(), (x,), backend=losing(gpu))
    assert (result.verdict, ILLEGAL_ACCESS in result.reason) == ("crashes", True)


def test_an_illegal_access_under_watch_is_a_crash(torch, gpu, x):
    with repromatrix.watch() as seen, pytest.raises(RuntimeError, match=ILLEGAL_ACCESS):
        torch.compile(lambda x: x.sin(), backend=losing(gpu))(x)
    assert [result.verdict for result in seen.results] == ["crashes"]


@pytest.mark.workers
def test_after_a_variant_has_lost_the_gpu_the_search_goes_on_in_a_new_process(tmp_path):
    code = f"""
    @torch.compiler.disable
    def use_gpu(x, is_compiled):
        if is_compiled and x.shape[0] == 1:
            os.environ["LOST"] = "1"
        if "LOST" in os.environ:
            raise RuntimeError("{ILLEGAL_ACCESS}")
    def f(x):
        use_gpu(x, compiling())
        return x + 1
    """
    write_bundle(tmp_path / "repros/lost", code, "settings: {backend: eager}")
    cell = cells("--torch", NEW, "--vary", "--no-script", cwd=tmp_path, status=1)["lost"]
    assert cell["verdict"] == "crashes"
    assert "It passes with x.shape[0] = 2." in cell["evidence"]["variants"]["condition"]
