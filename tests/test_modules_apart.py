"""A 16-bit backward pass that is too deep to check as a whole is decided module by module."""

import pytest
from helpers import HEADER, NEW, cells, write_bundle

pytestmark = pytest.mark.workers
DEEP = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        weight = self.linear.weight
        if {is_faulty} and compiling() and x.dtype == torch.bfloat16:
            weight = weight + (weight - weight.detach()) * 0.1
        return (self.norm(F.linear(x, weight, self.linear.bias)) * 1.5).sin()

def build():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(16)))
"""


def judged(folder, is_faulty):
    write_bundle(folder / "repros/deep", DEEP.format(is_faulty=is_faulty), "grad: backward")
    return cells("--torch", NEW, "--dtype", "bfloat16", "--device", "cpu", cwd=folder)["deep"]


def test_a_healthy_one_passes_and_says_that_its_modules_were_compiled_apart(tmp_path):
    cell = judged(tmp_path, is_faulty=False)
    assert cell["verdict"] == "rounding", cell["reason"]
    assert cell["evidence"]["coarsest"] > 0.5 > cell["resolution"]
    assert [limitation["kind"] for limitation in cell["limitations"]] == ["modules"]


def test_check_finds_a_fault_that_only_this_dtype_has(torch):
    import repromatrix

    exec(HEADER + DEEP.format(is_faulty=True), scope := {})
    model, x = scope["build"]().bfloat16(), torch.randn(64, 32).bfloat16()
    result = repromatrix.check(model, (x,), backward=True, backend="aot_eager_decomp_partition")
    assert result.verdict == "diverges", str(result)
    assert "What follows is for a `Block` by itself" in str(result)
