"""How often each check cries wolf on seeded random programs: python -m benchmarks.false_alarms
[COUNT] [FIRST_SEED]
"""

import os
import random
import sys
import tempfile
from pathlib import Path

from .common import RELEASE, product, row

STEPS = (
    """
F.linear(x, w, b) | x @ w.T + b | F.conv1d(x, k, padding=1) | F.layer_norm(x, (64,), b + 1, b) | F.group_norm(x, 4)
x.softmax(-1) * 64 | x.log_softmax(-1) + 4 | F.gelu(x) | F.gelu(x, approximate="tanh") | F.silu(x) | x.relu()
F.mish(x)
x.tanh() | x.sigmoid() - 0.5 | (x / 4).clamp(max=3).exp() | x.abs().log1p() | (x * x + 0.1).sqrt() | x.sin() + x.cos()
x.cumsum(-1) / 8 | x - x.mean(-1, keepdim=True) | x / (x.std(-1, keepdim=True) + 0.1) | F.normalize(x, dim=-1) * 8
x * (x * x).mean(-1, keepdim=True).add(1e-3).rsqrt() | ((x @ x.mT) / 8).softmax(-1) @ x | F.hardswish(x) | F.softplus(x)
F.scaled_dot_product_attention(x[None], x[None], x[None])[0] | x + first | x * first | x - x.amax(1, keepdim=True)
(x * 7).round() / 7 + x | torch.where(x > 0.3, x, x * 0.1) | F.avg_pool1d(x, 3, 1, 1) | x / 3 + 0.1 | x.erf()
F.interpolate(x[..., ::2], scale_factor=2.0, mode="linear") | F.batch_norm(x, None, None, training=True)
""".strip()
    .replace("\n", " | ")
    .split(" | ")
)
ENDINGS = (
    "x",
    "x",
    "x",
    "x.sum()",
    "x.mean(-1)",
    "(x, x.argmax(-1))",
    "(x, (x * 4).floor().long())",
    "x.logsumexp(1)",
)
SCRIPT = """import torch
import torch.nn.functional as F

def program(x, w, b, k):
    first = x
{steps}
    return {ending}

torch.manual_seed({seed})
inputs = [torch.randn(4, 16, 64), torch.randn(64, 64) / 8, torch.randn(64) / 4, torch.randn(16, 16, 3) / 7]
result = torch.compile(program)(*(t.requires_grad_({backward}) for t in inputs))
if {backward}:
    (result[0] if isinstance(result, tuple) else result).sum().backward()
"""


def random_script(seed: int) -> str:
    draw = random.Random(seed)
    steps = "\n".join(f"    x = {draw.choice(STEPS)}" for _ in range(draw.randint(2, 7)))
    return SCRIPT.format(
        steps=steps, ending=draw.choice(ENDINGS), seed=seed, backward=seed % 3 == 0
    )


def main() -> None:
    count, first = [*map(int, sys.argv[1:]), *(30, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        scripts = [Path(scratch, f"seed{seed}.py") for seed in range(first, first + count)]
        for seed, script in enumerate(scripts, first):
            script.write_text(random_script(seed))
        axes = ["--torch", RELEASE, "--dtype", "float32,bfloat16,float16", "--no-script"]
        axes += ["--device", os.environ.get("BENCH_DEVICE", "cpu")]
        cells = product("run", *scripts, *axes, cwd=scratch)[1]["cells"]
    row("dtype", "programs compared", "repromatrix", "same", "assert_close")
    for dtype in ("float32", "bfloat16", "float16"):
        ran = [cell for cell in cells if cell["dtype"] == dtype and "outputs" in cell["evidence"]]
        stock = (
            sum(any(o.get(check) is False for o in c["evidence"]["outputs"]) for c in ran)
            for check in ("same", "assert_close")
        )
        row(dtype, len(ran), sum(cell["verdict"] == "diverges" for cell in ran), *stock)
    for cell in cells:
        if cell["verdict"] not in ("identical", "rounding") or cell["evidence"]["problems"]:
            print(cell["id"], cell["verdict"], cell["reason"], cell["evidence"].get("problems"))


if __name__ == "__main__":
    main()
