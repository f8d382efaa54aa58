"""`--vary` and kernel files, in real workers."""

import contextlib

import pytest
from helpers import HEADER, NEW, OLD, ROOT, cells, cli, cli_json, write_bundle
from repromatrix.driver.cells.variation import VaryOptions
from repromatrix.driver.environments.releases import Release
from repromatrix.driver.planning.planner import Options, open_planner
from repromatrix.driver.releases.neighbours import with_neighbours
from repromatrix.driver.results.findings import Verification
from repromatrix.driver.running.cell_jobs import RunOptions

pytestmark = pytest.mark.workers
KERNELS = ROOT / "benchmarks" / "programs" / "kernels"
EAGER = "settings: {backend: eager}\n"
ON = ("--torch", NEW, "--device", "cpu")
FORM = """
class Model(nn.Module):
    def forward(self, x):
        return x.softmax(1)
{candidate}
ROWS, WIDTH = 4096, 3 * 2**17
BLOCK = 4096

def get_inputs():
    return [torch.rand(ROWS, WIDTH, device="cuda")]

def get_init_inputs():
    return []
"""
# By name: the kernel that it is made from, the fault, and a part of the reason.
PLANTED = {
    "store": (
        "gelu",
        ("476)), mask=places < count)", "476)))"),
        "writes 504 elements past the end of target",
    ),
    "load": (
        "row_max",
        ('mask=columns < width,\n            other=float("-inf"),', ""),
        "past the end of source",
    ),
    "accumulator": (
        "row_sum",
        ("0.0, tl.float32", "0.0, tl.float16"),
        "adds up in a float16 accumulator",
    ),
    "bias": (
        "layer_norm",
        (" + tl.load(bias + columns, mask=inside)", ""),
        "fails with random parameters",
    ),
    "idle": (
        "silu",
        ("x = x.contiguous()", "return x * x.sigmoid()"),
        "launched none of its Triton kernels",
    ),
}


def test_a_folder_of_kernel_files(tmp_path):
    (folder := tmp_path / "kernels").mkdir()
    for name, (kernel, fault, _) in PLANTED.items():
        source = (KERNELS / f"{kernel}.py").read_text()
        assert fault[0] in source
        guarded = source.replace(
            "    x = x.contiguous()", "    assert x.is_cuda\n        x = x.contiguous()"
        )
        (folder / f"{name}.py").write_text(guarded.replace(*fault))
    (folder / "notes.py").write_text("print('This is no kernel file.')")
    before = {path: path.read_bytes() for path in folder.iterdir()}

    found = cells("kernels", *ON, cwd=tmp_path, status=1)
    assert {name: cell["verdict"] for name, cell in found.items()} == {
        **dict.fromkeys(PLANTED, "diverges"),
        "idle": "uncompiled",
    }
    assert {
        name: cell["reason"]
        for name, cell in found.items()
        if PLANTED[name][2] not in cell["reason"]
    } == {}
    assert {
        (cell["device"], cell["confirmed"]) for name, cell in found.items() if name != "idle"
    } == {("triton-interpreter", True)}
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert (
        "It reads or writes outside a tensor with x.shape"
        in (tmp_path / "results/summary.md").read_text()
    )
    report = (tmp_path / "results/store/issue.md").read_text()
    assert "The candidate diverges from the reference" in report and "| with | verdict |" in report

    (failing,) = found["bias"]["variants"]["failing"]
    again = cells(
        failing["bundle"],
        "kernels/bias.py",
        *ON,
        "--no-vary",
        "--git-bisect",
        cwd=tmp_path,
        status=1,
    )
    assert [(cell["verdict"], cell["variants"]) for cell in again.values()] == [
        ("diverges", None),
        ("rounding", None),
    ]


def test_large_shapes_are_scaled_down_and_a_reference_alone_is_compiled(tmp_path):
    (tmp_path / "helper.py").write_text(
        "def softmax(x):\n    assert x.device.type == 'cuda'\n    return x.softmax(-1)"
    )
    candidate = (
        "import helper\nclass ModelNew(nn.Module):\n    forward = lambda self, x: "
        "helper.softmax(x)\n"
    )
    (tmp_path / "kernel.py").write_text(HEADER + FORM.format(candidate=candidate))
    (tmp_path / f"{'a' * 90}.py").write_text(HEADER + FORM.format(candidate=""))
    cuda = (
        "ModelNew = torch.utils.cpp_extension.load_inline('k', '', "
        "cuda_sources='__global__ void k() {}').k"
    )
    (tmp_path / "cuda.py").write_text(HEADER + FORM.format(candidate=cuda))
    (tmp_path / "half.py").write_text(HEADER + candidate)

    done = cli_json(
        "run",
        *sorted(tmp_path.glob("[akc]*.py")),
        "half.py",
        *ON,
        "--no-vary",
        "--flags",
        "eager",
        cwd=tmp_path,
    )
    found = {cell["repro"][:6]: cell for cell in done["cells"]}
    assert {name: cell["verdict"] for name, cell in found.items()} == {
        "aaaaaa": "identical",
        "cuda": "skipped",
        "kernel": "inconclusive",
    }
    assert found["kernel"]["reason"].startswith("The given input was not judged.")
    assert "were scaled down: 4,096 to " in found["kernel"]["limitations"][0]["text"]
    assert (
        "defines ModelNew, but not Model, get_inputs and get_init_inputs"
        in done["not_imported"][0]["reason"]
    )
    cli("add", "kernel.py", "--torch", NEW, cwd=tmp_path, status=0)
    code = (tmp_path / "repros/kernel/model.py").read_text()
    assert "BLOCK = 4096" in code and "ROWS, WIDTH = 4096" not in code


def test_a_variant_that_kills_the_worker_is_narrowed_and_saved(tmp_path):
    code = """
    import signal
    def BACKEND(graph, inputs):
        def run(*args):
            if args[-1].shape[1] == 1:
                os.kill(os.getpid(), signal.SIGSEGV)
            return graph(*args)
        return run
    def f(x):
        if not compiling() and not x.any():
            os.kill(os.getpid(), signal.SIGFPE)
        return x * 2
    """
    write_bundle(tmp_path / "repros/narrow", code)
    options = [*ON, "--vary", "--no-script"]
    cell = cells(*options, cwd=tmp_path, status=1)["narrow"]
    assert (cell["verdict"], cell["confirmed"]) == ("crashes", True)
    assert "It fails with x.shape[1] = 1. It passes with x.shape[1] = 2." in cell["reason"]
    assert cells(*options, cwd=tmp_path, status=1)["narrow"]["cached"]
    assert (
        "--bound takes NAME=LOW:HIGH"
        in cli("run", *options, "--bound", "x=1", cwd=tmp_path, status=2).stderr
    )
    unknown = cells(*options, "--pin", "y", cwd=tmp_path)["narrow"]
    assert (unknown["verdict"], "Its tensors are x." in unknown["reason"]) == ("broken", True)


def test_a_variant_counts_even_if_the_time_is_up_when_it_dies_or_hangs(tmp_path):
    code = """
    def f(x):
        return x * 2
    def kernel(x):
        if x.shape[1] != 32:
            time.sleep({})
            os.abort()
        return x * 2
    def build():
        global CANDIDATE
        CANDIDATE = kernel
        return f
    """
    write_bundle(tmp_path / "repros/dies", code.format(5), "settings: {candidate: hand_written}")
    write_bundle(tmp_path / "repros/hangs", code.format(999), "settings: {candidate: hand_written}")
    options = Options(
        results=tmp_path / "results", torch=[NEW], timeout=5, varying=VaryOptions(budget=5)
    )
    with contextlib.chdir(tmp_path), open_planner(options, RunOptions()) as planner:
        records = planner.runner.run(planner.plan([]).cells)
    assert [record.verdict for record in records] == ["crashes", "timeout"]


def test_verify_finds_the_neighbour_that_a_fix_misses(tmp_path):
    code = f"""
    IS_OLD = torch.__version__.startswith("{OLD}")
    def f(x):
        return x + compiling() * (IS_OLD or x.shape[1] == 1)
    """
    write_bundle(tmp_path / "repros/half_fixed", code, EAGER)
    options = Options(
        results=tmp_path / "results", torch=[NEW], device=["cpu"], varying=VaryOptions(True)
    )
    with contextlib.chdir(tmp_path), open_planner(options, RunOptions()) as planner:
        fixed = Verification("half_fixed", NEW, "fixed", "It passes.")
        found = with_neighbours(planner.runner, fixed, planner.plan([]).cells, Release.of(OLD))
    assert (found.finding, found.status) == ("still failing", 1)
    assert (
        "misses a nearby one" in found.reason and f"That input fails on {OLD} too." in found.reason
    )


def test_triage_reports_the_condition_and_a_script_of_the_variant_without_a_private_key(tmp_path):
    (tmp_path / "bug.py").write_text(f"""{HEADER}
def f(batch):
    return [x.sin() + compiling() * (x.shape[0] > 5) for x in batch.values()]
torch.compile(f, backend="eager")({{"patient-" + str(4711 * 3): torch.randn(4)}})
""")
    done = cli("triage", "bug.py", *ON, "--vary", "--no-bisect", cwd=tmp_path, status=1)
    report = (tmp_path / "results/bug/issue.md").read_text()
    assert "is 6 or more" in report and "the script fails on torch" in report
    stored = "".join(path.read_text() for path in (tmp_path / "results/bug").glob("cells/*.json"))
    assert "14133" not in report + stored + done.stdout
