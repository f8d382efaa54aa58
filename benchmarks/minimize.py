"""`minimize` on bugs buried in large models (`buried`), and beside torch's own minifier (`stock`).

Default: both.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import RELEASE, empty_cache, interpreter, plain_cache, product, row, timed

SEVEN = """import torch
import torch._inductor.config

torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"

def program(x):
    return x.{steps}

torch.manual_seed(0)
torch.compile(program)(torch.randn(20, 20))
"""
SOUND = ["sin()", "cos()", "sub(0.8)", "tanh()", "mul(2)", "exp()"]
BURIED = """import torch
import torch.nn.functional as F
from torch import nn

class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(20))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = F.layer_norm(x + torch.sin(layer(x)) * 0.5, (16,))
            if number == {place}:
                {bug}
        return x

torch.manual_seed(0)
with torch.no_grad():
    torch.compile(Deep())(torch.randn(2, 2, 6, 16))
"""
BUGS = {
    "uint8_min_lanes": (
        "2.16.0",
        12,
        "x = x + (x.abs() * 9 + 20).to(torch.uint8).flatten()[:40].amin() * x.cos() / 20",
    ),
    "expm1_small_rel": ("2.12.1", 6, "x = x + torch.expm1(x * 1e-5) * 1e5"),
    "norm_size1_shape": ("2.12.1", 19, "x = x[..., :1].norm(dim=-1)"),
}


def buried(folder: Path) -> None:
    for name, (release, place, bug) in BUGS.items():
        (folder / f"{name}.py").write_text(BURIED.format(place=place, bug=bug))
        seconds, found = product(
            "minimize", f"{name}.py", "--torch", release, "--to", name, cwd=folder
        )
        row(
            name,
            release,
            f"{found['before']} to {found['after']} {found['unit']}s",
            f"{seconds:.0f} s",
        )


def beside_stock(folder: Path, place: int) -> tuple[float, float]:
    """Each first shows the failure once, from an empty cache, as a user would have; then the
    minimising is timed.
    """
    folder.mkdir()
    (folder / "seven.py").write_text(
        SEVEN.format(steps=".".join([*SOUND[:place], "relu()", *SOUND[place:]]))
    )
    options = {"cwd": folder, "env": empty_cache(folder / "cache")}
    product("run", "seven.py", "--torch", RELEASE, "--no-script", **options)
    ours, found = product("minimize", "seven.py", "--torch", RELEASE, "--to", "seven", **options)
    assert found["after"] == 1 and "relu" in found["code"]
    variables = {
        **plain_cache(folder / "plain"),
        "TORCHDYNAMO_REPRO_AFTER": "aot",
        "TORCHDYNAMO_REPRO_LEVEL": "4",
    }
    options = {"cwd": folder, "env": variables, "stderr": subprocess.STDOUT}
    timed([interpreter(), "seven.py"], **options)
    theirs, log = timed([interpreter(), next(folder.rglob("minifier_launcher.py"))], **options)
    assert "relu" in (folder / "repro.py").read_text()
    queries = re.findall(r"Made (\d+) queries", log)[0]
    row(
        f"relu as operation {place + 1}",
        f"{ours:.1f} s",
        f"{theirs:.0f} s",
        queries,
        f"{theirs / ours:.1f}",
    )
    return ours, theirs


def stock(folder: Path) -> None:
    """The stock minifier's time depends on where the bug lies, so it is put in each of the seven
    places.
    """
    row("bug", "minimize", "torch's minifier", "its queries", "times as long")
    pairs = [beside_stock(folder / str(place), place) for place in range(len(SOUND) + 1)]
    ours, theirs = map(sum, zip(*pairs, strict=True))
    row("all seven", f"{ours:.0f} s", f"{theirs:.0f} s", "", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    for part in (buried, stock):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
