"""Exported scripts: as short as the failure allows, failing with the bug, and passing without it."""

import pytest
from cases import CASES
from helpers import HEADER, NEW, cli, plain_python, write_bundle

pytestmark = pytest.mark.workers
FAILS = "expected: {verdict: diverges}\n"
EAGER = "settings: {backend: eager}\n"
# What a script may have to hold. Each case below names those that it needs.
EXTRAS = (
    "manual_seed",
    "def run",
    "no_grad",
    "set_num_threads",
    ".eval()",
    "cotangent",
    "config.",
    "global ",
    "atol",
)
NEEDS = {
    "nothing": ("f = lambda x: (x > 0).int() + compiling()", EAGER, []),
    "not its settings": (
        "f = lambda x: (x > 0).int() + compiling()",
        "settings: {backend: eager, dynamic: false, epilogue_fusion: false, tf32: false}\n",
        [],
    ),
    "a seed, since few inputs show it": (
        "f = lambda x: (x > 0).int() + (compiling() and x[0, 0] * x[1, 1] * x[2, 2] < 0)",
        EAGER,
        ["manual_seed"],
    ),
    "its grad mode": (
        "f = lambda x: (x > 0).int() + (compiling() and not torch.is_grad_enabled())",
        EAGER,
        ["no_grad"],
    ),
    "its own inputs on each side": (
        "f = lambda x: (x > 0).int().sum() + x.neg_().numel() + compiling()",
        EAGER,
        ["manual_seed", "def run"],
    ),
    "its globals again": (
        "seen = []\ndef f(x):\n    seen.append(1)\n"
        "    return (x > 0).int() + len(seen) + compiling()",
        EAGER,
        ["manual_seed", "def run", "global "],
    ),
    "eval mode, or dropout would differ anyway": (
        "class Net(nn.Dropout):\n    def forward(self, x):\n"
        "        return super().forward(x) + compiling()\n"
        "def build():\n    return Net()",
        EAGER,
        [".eval()"],
    ),
    "random gradients, since those of a sum hide it": (
        "def f(x):\n    x = x + compiling() * (x - x.detach())\n    return x - x.flip(0)\n"
        "class Net(nn.Linear):\n    def forward(self, x):\n        return f(self.weight * 1)\n"
        "def build():\n    return Net(4, 2, bias=False)",
        f"{EAGER}grad: backward\n",
        ["manual_seed", "def run", "cotangent"],
    ),
}
# One of each kind of fault that needs another assertion.
KINDS = [
    "shape",
    "aliasing",
    "lost_update",
    "gradient",
    "scale_bf16",
    "only_eager_raises",
    "leaves_grad_mode",
]


def exported(folder, code, meta, *options):
    write_bundle(folder / "repros/bug", code, meta + FAILS)
    assert (
        "Verified"
        in cli(
            "export", "bug", "--torch", NEW, "-o", "out.py", *options, cwd=folder, status=0
        ).stdout
    )
    return (folder / "out.py").read_text()


def run_here(torch, script):
    torch.compiler.reset()
    with torch.enable_grad(), torch.random.fork_rng():
        exec(script, {"__name__": "script"})


@pytest.mark.parametrize("name", NEEDS)
def test_a_script_holds_only_what_the_failure_needs(tmp_path, name):
    code, meta, needed = NEEDS[name]
    script = exported(tmp_path, code, meta)
    assert [extra for extra in EXTRAS if extra in script] == needed, script
    assert "dynamic" not in script


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", KINDS)
def test_a_script_fails_with_the_fault_and_passes_once_it_is_gone(torch, tmp_path, name):
    code, meta = CASES[name][:2]
    script = exported(tmp_path, code, meta + EAGER)
    with pytest.raises(AssertionError):
        run_here(torch, script)
    run_here(
        torch,
        script.replace("compiling = torch.compiler.is_compiling", "compiling = lambda: False"),
    )


def test_a_file_is_loaded_only_where_the_values_matter_and_the_script_works_as_a_test(tmp_path):
    """The fault needs one particular element, in a tensor too large to write out."""
    script = (
        "x = torch.randn(5000)\nx[77] = 12345.0\n"
        "torch.compile(lambda x: x + (x == 12345) * compiling(), backend='eager')(x)"
    )
    (tmp_path / "bug.py").write_text(HEADER + script)
    done = cli(
        "export", "bug.py", "--torch", NEW, "--pytest", "-o", "test_bug.py", cwd=tmp_path, status=0
    )
    assert "loads from test_bug_tensors.pt" in done.stdout
    test = "import test_bug; test_bug.test_bug()"
    plain = plain_python("-c", test, cwd=tmp_path)
    assert "Mismatched elements: 1 / 5000" in plain.stderr


def test_a_death_is_verified_however_much_it_prints(tmp_path):
    code = """
    @torch.compiler.disable
    def die():
        os.write(2, b"stack\\n" * 5000)
        os.abort()
    def f(x):
        if compiling():
            die()
        return x + 1
    """
    write_bundle(
        tmp_path / "repros/dies", code, "settings: {backend: eager}\nexpected: {verdict: crashes}"
    )
    assert (
        "Verified"
        in cli("export", "dies", "--torch", NEW, "-o", "out.py", cwd=tmp_path, status=0).stdout
    )


def test_a_script_that_fails_in_eager_too_is_not_called_verified(tmp_path):
    """Its state lies in a library, so the script cannot give each side a fresh one."""
    code = (
        "import random\nrandom.calls = []\nf = lambda x: "
        "random.calls.append(1) or x + len(random.calls) + compiling()"
    )
    write_bundle(tmp_path / "repros/bug", code, EAGER + FAILS)
    done = cli("export", "bug", "--torch", NEW, "-o", "out.py", cwd=tmp_path, status=3)
    assert "it also fails when both sides run in eager" in done.stdout
