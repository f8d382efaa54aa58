"""Ordinary programs: a verdict says what it does not cover, and blames torch only for what is
torch's.
"""

import json
import re
import textwrap

import pytest
from helpers import HEADER, NEW, OLDEST, cells, cli, cli_json

pytestmark = pytest.mark.workers
PASSES = ("identical", "rounding")
MIX = "class Mix(nn.Module):\n    def forward(self, a, b):\n        return a * 2 - b\n"
# By name: the script, its possible verdicts, the kinds of its limitations, and a part of the
# reason.
CASES = {
    "mostly_eager": (
        """
        class Block(nn.Linear):
            def forward(self, x):
                torch._dynamo.graph_break()
                return super().forward(x)
        blocks = [Block(4, 4) for _ in range(5)]
        head = nn.Linear(4, 1)
        def body(x):
            for block in blocks:
                x = torch.compiler.disable(block)(x)
            return x
        torch.compile(lambda x: head(body(x)), backend="eager")(torch.ones(4))
        """,
        PASSES,
        ["eager_fallback"],
        "only 1 of 6 linear or convolution layers",
    ),
    "dropout": (
        "torch.compile(nn.Dropout(0.3))(torch.ones(64))",
        PASSES,
        ["random_numbers"],
        "fallback_random = True",
    ),
    "next_batch": (
        """
        batches = (batch for batch in list(torch.ones(3, 4)))
        fetch = torch.compiler.disable(lambda: next(batches))
        step = torch.compile(lambda: fetch().sin(), backend="eager")
        for _ in range(3):
            step()
        """,
        PASSES,
        ["python"],
        "each of its graphs was compared",
    ),
    "next_batch_without_a_graph": (
        "batches = (batch for batch in torch.ones(3, 4))\n"
        "step = torch.compile(lambda: next(batches), backend='eager')\nstep(), step(), step()",
        ["uncompiled"],
        [],
        "no graph",
    ),
    "optimizer_with_scheduler": (
        """
        weight = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.Adam([weight], lr=torch.tensor(0.01))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = torch.compile(optimizer.step, backend="aot_eager")
        for _ in range(2):
            weight.grad = torch.randn(4)
            step()
            scheduler.step()
        """,
        PASSES,
        [],
        "",
    ),
    "context_applied_again": (
        """
        context = torch.compile(nn.Tanh(), backend="eager").dynamo_ctx
        step = lambda x: x + compiling()
        assert (compiled := context(step)).__wrapped__ is step
        compiled(torch.ones(4))
        """,
        ["diverges"],
        [],
        "4 of 4 elements",
    ),
    "copy_of_a_compiled_module": (
        """
        import copy, io
        class Net(nn.Module):
            def forward(self, x):
                return x + (compiling() and not self.training)
        net = torch.compile(Net(), backend="eager")
        torch.save(net, io.BytesIO())
        copy.deepcopy(net).eval()(torch.ones(4))
        """,
        ["diverges"],
        [],
        "4 of 4 elements",
    ),
    "compiled_in_an_unknown_way": (
        """
        torch.compile(torch.sin, backend="eager")(torch.ones(4))
        within_torch = {"__name__": "torch.elsewhere", "torch": torch}
        eval("torch.compile(lambda x: x.cos())", within_torch)(torch.ones(4))
        """,
        PASSES,
        ["calls"],
        "outside the calls that were compared, from compiled_in_an_unknown_way.py:9",
    ),
    "mapping_with_its_own_iteration": (
        """
        import collections
        class Rows(collections.UserDict):
            __iter__ = lambda self: iter(self.data["x"])
            keys = lambda self: self.data.keys()
        class Unreadable(Rows):
            keys = None
        for kind in (Rows, Unreadable):
            torch.compile(lambda rows: rows.data["x"] + 1, backend="eager")(kind(x=torch.ones(2, 2)))
        """,
        PASSES,
        ["python"],
        "",
    ),
    "gradient_through_a_hook": (
        """
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        net[0].register_forward_hook(lambda module, args, out: torch.compiler.disable(setattr)(time, "kept", out))
        out = torch.compile(lambda x: net(x.sin()).cos(), backend="aot_eager")(torch.ones(4))
        (out.sum() + time.kept.sum()).backward()
        """,
        PASSES,
        ["eager_fallback", "python"],
        "a gradient enters it other than through its results",
    ),
    "nested_tensor": (
        "x = torch.nested.nested_tensor([torch.randn(3, 64), torch.randn(5, 64)], "
        "layout=torch.jagged)\n"
        "torch.compile(lambda x: F.layer_norm(F.gelu(x), (64,)))(x)",
        ["rounding"],
        [],
        "",
    ),
    "wrong_nested_tensor": (
        "x = torch.nested.nested_tensor([torch.randn(3, 64), torch.randn(5, 64)], "
        "layout=torch.jagged)\n"
        "torch.compile(lambda x: F.gelu(x) * (1.0001 if compiling() else 1), backend='eager')(x)",
        ["diverges"],
        [],
        "",
    ),
    "wrong_export": (
        MIX
        + (
            "x = torch.ones(4)\ntorch.export.export(Mix(), (x, x), "
            "strict=True).module()(torch.arange(4.0), x)"
        ),
        ["diverges"],
        [],
        "",
    ),
    "right_export": (
        MIX
        + (
            "x = torch.ones(4)\ntorch.export.export(Mix(), (x + 1, "
            "x)).module()(torch.arange(4.0), x)"
        ),
        PASSES,
        [],
        "",
    ),
    "package_with_other_strides": (
        MIX
        + "x = torch.arange(6.0).view(2, 3)\nexported = torch.export.export(Mix(), (x, x + 1))\n"
        "package = "
        "torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(exported))\n"
        "package(x.t().contiguous().t(), x)",
        ["broken"],
        [],
        "stride",
    ),
    "wrong_fake_kernel": (
        """
        @torch.library.custom_op("demo::turn", mutates_args=())
        def turn(x: torch.Tensor) -> torch.Tensor:
            return (x * 2).t()
        turn.register_fake(lambda x: x.new_empty(x.shape[::-1]))
        torch.compile(lambda x: turn(x) + 1)(torch.randn(3, 4))
        """,
        ["broken"],
        [],
        "fake",
    ),
    "undeclared_write": (
        """
        library = torch.library.Library("demo", "FRAGMENT")
        library.define("bump(Tensor x) -> ()")
        library.impl("bump", lambda x: (x.add_(5), None)[1], "CPU")
        torch.library.register_fake("demo::bump", lambda x: None, lib=library)
        def f(x):
            y = x * 2
            torch.ops.demo.bump(y)
            return y
        torch.compile(f, backend="aot_eager")(torch.ones(3))
        """,
        ["broken"],
        [],
        "demo::bump",
    ),
    "right_operator_beside_a_fault": (
        """
        @torch.library.custom_op("demo::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        double.register_fake(torch.empty_like)
        torch.compile(lambda x: double(x) + compiling(), backend="aot_eager")(torch.ones(3))
        """,
        ["diverges"],
        [],
        "",
    ),
    "scan_in_float64": (
        """
        from torch._higher_order_ops.scan import scan
        def f(x, gain):
            step = lambda state, row: ((state * gain + row).tanh().clone(), (state * gain).clone())
            return scan(step, torch.zeros(4, dtype=x.dtype), x)[1]
        gain = torch.randn(4, dtype=torch.float64, requires_grad=True)
        torch.compile(f, fullgraph=True)(torch.randn(5, 4, dtype=torch.float64), gain).sum().backward()
        """,
        PASSES,
        [],
        "",
    ),
    "resized_bytes": (
        "resize = lambda x: F.interpolate(x, size=(48, 48), mode='bilinear')\n"
        "torch.compile(resize)(torch.randint(256, (1, 3, 100, 140), dtype=torch.uint8))",
        ["unstable"],
        [],
        "",
    ),
    "wrongly_resized_bytes": (
        "resize = lambda x: F.interpolate(x, size=(48, 48), mode='bilinear', "
        "align_corners=compiling())\n"
        "torch.compile(resize, backend='eager')(torch.randint(256, (1, 3, 100, 140), "
        "dtype=torch.uint8))",
        ["diverges"],
        [],
        "",
    ),
    "numpy_draws": (
        "import numpy\ntorch.compile(lambda x: x + numpy.random.random(x.shape), "
        "backend='eager')(numpy.ones(9))",
        ["inconclusive"],
        [],
        "random",
    ),
    "running_mean_of_normalised_values": (
        """
        layers = [nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1)]
        net = torch.compile(nn.Sequential(*layers))
        for _ in range(3):
            net(torch.rand(64, 8))
        """,
        PASSES,
        [],
        "",
    ),
    "other_strides": (
        "f = lambda x: (x.t().contiguous().t() if compiling() else x) + 1\n"
        "torch.compile(f, backend='eager')(torch.ones(2, 3))",
        PASSES,
        [],
        "The strides differ",
    ),
    "returns_a_generator": (
        "def f(x):\n    rows = (row for row in x + 1)\n"
        "    return list(rows) if compiling() else rows\n"
        "torch.compile(f, backend='eager')(torch.ones(2))",
        ["diverges"],
        [],
        "generator",
    ),
}
RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
is_wrong = dist.get_rank() == int(sys.argv[1])
net = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
torch.compile(lambda x: net(x) + (compiling() and is_wrong), backend="eager")(torch.ones(4)).sum().backward()
dist.destroy_process_group()
"""


def write(folder, name, code):
    (folder / f"{name}.py").write_text(HEADER + textwrap.dedent(code))
    return f"{name}.py"


def kinds_of(cell):
    return [limitation["kind"] for limitation in cell["limitations"]]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    scripts = [write(folder, name, case[0]) for name, case in CASES.items()]
    return folder, cells(*scripts, "--torch", NEW, "--no-script", cwd=folder)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_and_its_limitations(ran, name):
    cell = ran[1][name]
    _, verdicts, kinds, words = CASES[name]
    assert cell["verdict"] in verdicts, cell["reason"]
    assert kinds_of(cell) == kinds, cell["reason"]
    assert words in cell["reason"]


def test_a_headline_opens_with_what_was_not_compared_and_never_speaks_of_filing(ran):
    folder, found = ran
    for name, cell in found.items():
        if cell["verdict"] in PASSES:
            page = (folder / "results" / name / "issue.md").read_text()
            opening = (
                "Compiled and eager agree"
                if not cell["limitations"]
                else cell["limitations"][0]["text"][:30]
            )
            assert page.startswith(f"**{opening}")
            assert "filing" not in page
    assert re.search(r"graph break at mostly_eager.py:\d+ \(", found["mostly_eager"]["reason"])


def test_the_oldest_release_is_followed_into_its_graphs_too(tmp_path):
    names = ("mostly_eager", "next_batch", "context_applied_again")
    scripts = [write(tmp_path, name, CASES[name][0]) for name in names]
    found = cells(*scripts, "--torch", OLDEST, "--no-script", cwd=tmp_path)
    for name in names:
        assert (found[name]["verdict"] in CASES[name][1], kinds_of(found[name])) == (
            True,
            CASES[name][2],
        ), found[name]


@pytest.mark.parametrize(("wrong_rank", "verdict"), [(1, "diverges"), (2, "identical")])
def test_nproc_judges_every_rank(tmp_path, wrong_rank, verdict):
    options = ["--torch", NEW, "--nproc", 2, f"--args={wrong_rank}", "--no-script"]
    cell = cells(write(tmp_path, "ranks", RANKS), *options, cwd=tmp_path)["ranks"]
    assert (cell["verdict"], "ranks" in kinds_of(cell)) == (verdict, False), cell["reason"]


def test_a_script_for_torchrun_that_ran_on_one_rank_says_so(tmp_path):
    cell = cells(write(tmp_path, "ranks", RANKS), "--torch", NEW, "--args=1", cwd=tmp_path)["ranks"]
    assert (cell["verdict"], kinds_of(cell)) == ("identical", ["eager_fallback", "ranks"])
    assert "--nproc" in cell["reason"]


def test_variants_that_were_not_tried_are_said_first(tmp_path):
    script = write(
        tmp_path, "nothing_to_vary", "torch.compile(lambda: torch.ones(2) + 1, backend='eager')()"
    )
    cell = cli_json("run", script, "--torch", NEW, "--vary", cwd=tmp_path)["cells"][0]
    assert kinds_of(cell) == ["variants"]
    assert cli("run", script, "--torch", NEW, "--vary", cwd=tmp_path).stdout.startswith(
        "nothing_to_vary: No variant"
    )


def test_a_failure_that_needs_the_whole_script_ends_as_a_short_one(tmp_path):
    code = """
    torch.distributed.init_process_group("gloo")
    net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
    torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
    shared = nn.parallel.DistributedDataParallel(net)
    torch.compile(lambda x: shared(x).relu())(torch.randn(4, 16))
    """
    job = write(tmp_path, "job", "import torch._inductor.config" + textwrap.dedent(code))
    cli("run", job, "--torch", NEW, "--nproc", 2, cwd=tmp_path, status=1)
    found = json.loads((tmp_path / "results/job/script.json").read_text())
    script = (tmp_path / "results/job/repro.py").read_text()
    assert ("relu" in script, "distributed" in script, len(script.splitlines()) < 25) == (
        True,
        False,
        True,
    ), found
    assert "the script fails on torch" in (tmp_path / "results/job/issue.md").read_text()
