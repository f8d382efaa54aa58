"""Where tensors go, and what follows them there. The meta device stands in for a GPU."""

import textwrap
from unittest import mock

import pytest
from helpers import write_bundle
from repromatrix.core.jobs import ProgramSpec

pytestmark = pytest.mark.usefixtures("torch")


def program(folder, code, device="meta", **settings):
    from repromatrix.engine.bundles.program import Program

    with mock.patch("sys.path", []):
        return Program(ProgramSpec(str(write_bundle(folder, code)), device, "native", settings))


def test_decorators_see_the_cells_device(tmp_path):
    code = "DEVICE = 'cpu'\nseen = []\n@(lambda f: seen.append(DEVICE) or f)\ndef f(x): ..."
    assert vars(program(tmp_path, code).execute())["seen"] == ["meta"]


def test_a_triton_kernels_caches_are_not_the_programs_state(torch):
    from repromatrix.engine.numerics.walk import walk

    kernel = type("JITFunction", (type("KernelInterface", (), {}),), {})()
    kernel.cache = {}
    before = list(walk(kernel, "kernel"))
    kernel.cache["sm_90"] = object()
    assert list(walk(kernel, "kernel")) == before


@pytest.mark.parametrize(
    ("device", "settings", "calls"),
    [
        ("cuda", {"mode": "reduce-overhead"}, 3),
        ("cuda", {"triton.cudagraphs": True}, 3),
        ("cuda", {}, 1),
    ],
)
def test_cuda_graphs_are_called_until_they_replay(tmp_path, device, settings, calls):
    assert len(program(tmp_path, "f = torch.sin", device, **settings).calls) == calls


@pytest.mark.parametrize(("capturable", "device"), [(True, "meta"), (False, "cpu")])
def test_an_optimizers_step_goes_where_it_needs_it(torch, capturable, device):
    from repromatrix.engine.bundles.program import place_step_counts
    from repromatrix.engine.numerics.walk import walk

    optimizer = torch.optim.Adam(
        [weight := torch.ones(1, requires_grad=True)], capturable=capturable
    )
    optimizer.state[weight]["step"] = torch.zeros(())
    place_step_counts(list(walk(optimizer, "optimizer")), "meta")
    assert optimizer.state[weight]["step"].device.type == device


def test_what_was_put_on_the_cpu_stays_there(torch):
    from repromatrix.engine.bundles.codec import Decoder, Encoder
    from repromatrix.engine.numerics.tensors import Converter

    lengths, cpu = torch.ones(2), torch.device("cpu")
    stored = Encoder(
        lambda value: None, stays_on_cpu=lambda value: value is lengths or value is cpu
    )([lengths, torch.ones(2), cpu, torch.device("cpu")])
    found = Decoder(Converter("meta"), None)(stored)
    assert [getattr(value, "device", value).type for value in found] == [
        "cpu",
        "meta",
        "cpu",
        "meta",
    ]


def test_every_mark_survives(torch):
    from repromatrix.engine.bundles.codec import Decoder, Encoder
    from repromatrix.engine.numerics.tensors import Converter
    from repromatrix.engine.torch_private import shape_marks

    x = torch.ones(4, 4)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    torch._dynamo.decorators.mark_unbacked(x, 1)
    torch._dynamo.mark_static_address(x, guard=True)
    marks = shape_marks(Decoder(Converter("cpu", copy=True), None)(Encoder(lambda value: None)(x)))
    assert marks == {
        "mark_dynamic": [0],
        "mark_unbacked": [1],
        "bounds": [[0, 2, 8]],
        "static_address": [True],
    }


def test_recording_keeps_each_cards_generator_and_reseeds_no_other(torch, monkeypatch):
    from repromatrix.engine.recording.recording import CallLog, undisturbed

    states = {0: torch.tensor([1]), 1: torch.tensor([2])}
    cards = {
        **{
            "is_initialized": lambda: True,
            "device_count": lambda: 2,
            "get_rng_state": lambda card=0: states[card],
        },
        "set_rng_state": lambda state, card=0: states.update({card: state}),
        "get_rng_state_all": lambda: list(states.values()),
        "set_rng_state_all": lambda given: states.update(enumerate(given)),
        "current_device": lambda: 0,
        "manual_seed": lambda seed: states.update({0: torch.tensor([seed])}),
        "manual_seed_all": lambda seed: pytest.fail("every card was reseeded"),
    }
    for name, function in cards.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with undisturbed():
        states[1] = torch.tensor([7])
    assert [int(state) for state in states.values()] == [1, 2]
    log = CallLog()
    call = log.open_call((), {})
    states[0] = torch.tensor([5])
    log.close_call(call, [])
    assert (int(call["device_rng"]), "rng" in call) == (1, False)


@pytest.mark.workers
def test_a_script_for_cuda_is_recorded_with_its_placement(torch, tmp_path):
    from helpers import NEW, cli

    script = """
    import torch
    torch.set_default_device("cuda")
    on_card, on_host, host = torch.Generator("cuda"), torch.Generator(), torch.device("cpu")
    @torch.library.custom_op("mine::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2
    @torch.autocast("cuda")
    def f(x):
        draws = torch.rand(2, generator=on_card), torch.rand(2, generator=on_host, device=host)
        return twice(x) + draws[0], draws[1]
    torch.compile(f)(torch.ones(2))
    """
    (tmp_path / "placed.py").write_text(textwrap.dedent(script))
    cli("add", "placed.py", "--torch", NEW, cwd=tmp_path, status=0)
    code = (tmp_path / "repros/placed/model.py").read_text()
    for part in (
        "Generator(DEVICE)",
        "Generator()",
        'torch.device("cpu")',
        "device_types=DEVICE",
        "autocast(DEVICE",
    ):
        assert part in code
    assert torch.load(tmp_path / "repros/placed/input.pt")["__calls__"][0]["on_device"]


def test_a_sample_with_other_random_numbers_drops_the_cards_recorded_state(tmp_path):
    from repromatrix.engine.bundles.bundle_case import with_free_draws

    recorded = program(tmp_path, "f = torch.sin").with_calls(
        [{"args": [], "kwargs": {}, "rng": 1, "device_rng": 2}]
    )
    assert with_free_draws(recorded, 1).calls == [{"args": [], "kwargs": {}}]
