"""Unedited scripts and live models become bundles whose eager results equal the originals'."""

import json
import textwrap

import pytest
import yaml
from helpers import HEADER, NEW, OLD, cells, cli, cli_json, serve, with_torch

pytestmark = pytest.mark.workers

SCRIPTS = {
    "closure": """
        def make(scale):
            table = nn.Embedding(9, 4)
            shift = torch.randn(4)
            return lambda ids, k=scale: table(ids) * k + shift
        print("SECRET", torch.compile(make(3))(torch.tensor([1, 5])))
    """,
    "method": """
        class Net(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)
                self.b.weight = self.a.weight
                self.noise = torch.randn(width)
            @torch.compile(fullgraph=True)
            def forward(self, x):
                return self.b(self.a(x)) + self.noise
        net = Net(4).double()
        net.a.register_forward_hook(lambda module, args, out: out * 2)
        net.b.bias.requires_grad_(False)
        net(torch.randn(2, 4, dtype=torch.float64)).sum().backward()
        sys.exit(1)
    """,
    "cuda": """
        if not torch.cuda.is_available():
            sys.exit("no GPU")
        net = nn.Linear(4, 4).cuda()
        def f(x):
            return net(x) + torch.ones(4, device="cuda:0")
        with torch.autocast("cuda", dtype=torch.bfloat16), torch.no_grad():
            torch.compile(f)(torch.randn(2, 4, device="cuda"))
        torch.cuda.synchronize()
    """,
    "several": """
        x = torch.randn(4, 6)
        torch.compile(torch.sin)(x[:, ::2])
        assert not torch.compile(F.gelu, dynamic=True)(x, approximate="tanh").any()
        torch._dynamo.config.capture_scalar_outputs = True
        with torch._inductor.config.patch(epilogue_fusion=False):
            torch.compile(torch.Tensor.softmax, options={"pattern_matcher": False})(x, -1)
    """,
    "step": """
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.3)
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss
        step(torch.randn(5, 4))
        fast = torch.compile(step, backend="eager")
        for _ in range(3):
            fast(torch.randn(5, 4))
    """,
    "loop": """
        model, gain = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), 1.0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        fast = torch.compile(lambda x: model(x) * gain, backend="aot_eager")
        for gain in (2.0, 3.0):
            fast(torch.randn(3, 4)).sum().backward()
            optimizer.step()
        model.eval()
        with torch.inference_mode():
            fast(torch.randn(3, 4))
    """,
    "objects": """
        import collections, dataclasses, enum
        @dataclasses.dataclass
        class Config:
            gain: float = 2.0
        class Mode(enum.Enum):
            UP = 1
        Pair = collections.namedtuple("Pair", "left right")
        class Cache:
            def __init__(self):
                self.rows = [torch.randn(2)]
        config = Config(gain=5.0)
        def f(net, pair, cache, mode, dtype):
            cache.rows.append(net(pair.left) * config.gain)
            return torch.cat(cache.rows).to(dtype) + mode.value + pair.right
        left = torch.randn(2)
        torch._dynamo.maybe_mark_dynamic(left, 0)
        torch.compile(f, backend="eager")(nn.Linear(2, 2), Pair(left, 1.5), Cache(), Mode.UP, torch.float16)
    """,
    "operator": """
        @torch.library.custom_op("mine::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        @twice.register_fake
        def _(x):
            return torch.empty_like(x)
        def test_it():
            torch.compile(lambda x: twice(x).cos(), backend="aot_eager", fullgraph=True)(torch.randn(3))
    """,
    "transformed": """
        from torch.func import grad, vmap
        bias, x = torch.randn(3), torch.ones(7, 5)
        def loss(w, x):
            return torch.tanh(x @ w + bias).sum()
        loss = vmap(grad(loss), in_dims=(None, 0))
        torch.compile(torch.no_grad()(lambda w, x: loss(w, x) * 2), backend="eager")(torch.randn(5, 3), x)
    """,
    "parametrised": """
        import types
        def test_it(size):
            torch.compile(torch.sin, backend="eager")(torch.randn(size))
        test_it.pytestmark = [types.SimpleNamespace(name="parametrize", args=("size", [2, 3]))]
    """,
    "beside": """
        from helper import Scale
        def build():
            return Scale(torch.load("input.pt")[0])
        def main():
            model = build()
            model.compile(backend="eager")
            model(torch.load(os.path.join(os.path.dirname(__file__), "input.pt"), map_location="cuda"))
        if __name__ == "__main__":
            main()
    """,
}
HELPER = (
    "from torch import nn\nclass Scale(nn.Module):\n    def __init__(self, by):\n"
    "        super().__init__()\n"
    "        self.by = nn.Parameter(by)\n    def forward(self, x):\n        return x * self.by\n"
)
REFUSED = {
    "syntax": ("def f(:", "not valid Python"),
    "missing": ("import not_a_package", "--with and the name of the package that provides it"),
    "renamed": ("import sklearn", "Pass --with scikit-learn"),
    "unreached": (
        "if sys.argv[1:]:\n    torch.compile(abs)(1)",
        "on line 7, which was not reached. If that takes an",
    ),
    "idle": ("print(1)", "never calls torch.compile"),
    "uncalled": ("torch.compile(torch.sin)", "never calls it"),
    "raises": (
        "torch.compile(torch.mm)(torch.ones(2, 3), torch.ones(2, 3))",
        "(2x3 and 2x3).",
    ),
    "dies": ("os.abort()", "SIGABRT"),
}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    from helpers import SAMPLE

    folder = tmp_path_factory.mktemp("scripts")
    for name, code in {**SCRIPTS, **{name: code for name, (code, _) in REFUSED.items()}}.items():
        (folder / f"{name}.py").write_text(HEADER + textwrap.dedent(code))
    (folder / "wïndows one.py").write_bytes(
        (HEADER + "if True:\n\ttorch.compile(abs)(torch.ones(2))")
        .replace("\n", "\r\n")
        .encode("utf-16")
    )
    scripts = sorted(folder.glob("*.py"))
    (folder / "helper.py").write_text(HELPER)
    (folder / "input.pt").write_bytes((SAMPLE / "input.pt").read_bytes())
    return folder, cli_json(
        "run",
        *(path.name for path in scripts),
        "--torch",
        NEW,
        "--flags",
        "aot-eager",
        cwd=folder,
        status=3,
    )


@pytest.mark.parametrize("name", [*SCRIPTS, "several.2", "several.3", "wïndows one"])
def test_the_bundle_repeats_the_script_bit_for_bit(imported, name):
    folder, run = imported
    found = {cell["repro"]: cell for cell in run["cells"]}
    assert name in found, run["not_imported"]
    assert found[name]["verdict"] in ("identical", "rounding"), found[name]["reason"]
    assert not json.loads((folder / "results" / name / "repro.json").read_text())["meta"].get(
        "notes"
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_script_that_cannot_be_imported_gets_its_cause(imported, name):
    assert (
        REFUSED[name][1]
        in {entry["source"]: entry["reason"] for entry in imported[1]["not_imported"]}[f"{name}.py"]
    )


def test_settings_in_force_are_frozen(imported):
    settings = {cell["repro"]: cell["settings"] for cell in imported[1]["cells"]}
    own = {
        "dynamo.capture_scalar_outputs": True,
        "epilogue_fusion": False,
        "pattern_matcher": False,
    }
    assert settings["several.3"] == {**own, "backend": "aot_eager"}
    assert settings["cuda"]["autocast"] == "bfloat16"


def test_add_writes_plain_readable_source_that_the_dtype_axis_reaches(imported):
    folder = imported[0]
    for name in ("closure", "cuda"):
        cli("add", f"{name}.py", "--torch", NEW, cwd=folder, status=0)
    assert "SECRET" not in (folder / "repros/closure/model.py").read_text()
    assert yaml.safe_load((folder / "repros/cuda/repro.yaml").read_text())["reported_on"] == {
        "device": "cuda"
    }
    plain = (
        "import model\nnet = model.build()\nnet.load_state_dict(torch.load('sd.pt'))\n"
        "print(net(*torch.load('input.pt')).shape)"
    )
    assert with_torch(plain, folder / "repros/closure", OLD).strip() == "torch.Size([2, 4])"
    cell = cells(
        "closure",
        "--torch",
        NEW,
        "--dtype",
        "bf16",
        "--flags",
        "eager",
        "--results",
        "other",
        cwd=folder,
    )["closure"]
    assert cell["evidence"]["dtypes"] == ["bfloat16", "int64"]


def test_an_issue_from_github_becomes_a_bundle(tmp_path):
    body = "```python\ntorch.compile(torch.cos)(torch.ones(3))\n```\nPyTorch version: 2.10.0+cu126"
    with serve(
        {"/repos/o/r/issues/7": json.dumps({"title": "A: title", "body": body}).encode()}
    ) as (address, _):
        cli(
            "add",
            "https://github.com/o/r/issues/7",
            "--yes",
            "--torch",
            NEW,
            cwd=tmp_path,
            env={"GITHUB_API_URL": address},
            status=0,
        )
    meta = yaml.safe_load((tmp_path / "repros/issue_7/repro.yaml").read_text())
    assert (meta["title"], meta["reported_on"]) == ("A: title", {"torch": "2.10.0"})


def test_a_planted_miscompile_survives_capture_by_both_routes(tmp_path):
    (tmp_path / "layers.py").write_text(
        HEADER + "class Cache:\n    def __init__(self):\n        self.rows = torch.randn(1, 4)\n"
        "class Block(nn.Module):\n    def __init__(self, width):\n"
        "        super().__init__()\n        self.fc = nn.Linear(width, width)\n"
        "    def forward(self, x, cache):\n        cache.rows = torch.cat([cache.rows, x])\n"
        "        return self.fc(cache.rows).relu()\n"
    )
    code = """
    import warnings, harness, layers
    warnings.filterwarnings("error", "repromatrix")
    model, cache = nn.ModuleDict({"block": layers.Block(4)}), layers.Cache()
    planted = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    for route in ("export", "classes"):
        harness.capture(model, f"repros/{route}", submodule="block", calls=2, route=route, settings=planted)
        with torch.no_grad():
            for _ in range(3):
                model["block"](torch.randn(2, 4), cache=cache)
        with open(f"repros/{route}/repro.yaml", "a") as file:
            file.write("expected: {verdict: diverges}")
    assert not model["block"]._forward_hooks
    """
    with_torch(code, tmp_path)
    (tmp_path / "layers.py").unlink()
    found = cells("--torch", OLD, "--no-script", cwd=tmp_path, status=0)
    assert [(cell["verdict"], cell["evidence"]["calls"]) for cell in found.values()] == [
        ("diverges", 2)
    ] * 2
    assert "layers" not in (tmp_path / "repros/export/model.py").read_text()
