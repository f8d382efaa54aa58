"""Kernel files around functions that were written elsewhere.

Each sets one beside a reference in plain torch.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

FILE = """import math
import torch
import torch.nn.functional as F
{imports}

DECLARED = {declared!r}


class Model(torch.nn.Module):
    def forward(self, {arguments}):
        return {reference}


class ModelNew(torch.nn.Module):
    def forward(self, {arguments}):
        return {candidate}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""
HELPERS = """

def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rotated(x, cos, sin):
    cos, sin = (torch.cat([half, half], -1)[:, None] for half in (cos, sin))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def sparsemax(x):
    ordered = x.sort(-1, descending=True).values
    limits = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - limits.amax(-1, keepdim=True)).clamp(min=0)


def jsd(q, p):
    mean = ((p.exp() + q.exp()) / 2).log()
    return ((p.exp() * (p - mean)).sum() + (q.exp() * (q - mean)).sum()) / 2 / len(q)
"""


@dataclass(frozen=True)
class Kernel:
    arguments: str
    inputs: str
    reference: str
    candidate: str
    atol: float  # Those of its project's own tests.
    rtol: float
    declared: dict[str, object] = field(default_factory=dict)
    imports: str = ""

    def text(self, imports: str) -> str:
        return FILE.format(**{**vars(self), "imports": f"{imports}\n{self.imports}"})


def randn(*shapes: str, then: str = "") -> str:
    return ", ".join(f"torch.randn({shape}){then}" for shape in shapes)


# By file: the line at which its demonstration and its benchmark begin, which would take the
# interpreter hours.
TUTORIAL_ENDS = {
    "02-fused-softmax": "torch.manual_seed(0)",
    "03-matrix-multiplication": "torch.manual_seed(0)",
    "05-layer-norm": "def test_layer_norm(",
    "06-fused-attention": "@pytest.mark.parametrize",
}
HALF = ".half()"
TUTORIALS = {
    "02-fused-softmax": Kernel(
        "x", randn("183, 781"), "x.softmax(1)", "tutorial.softmax(x)", 1e-8, 1e-5
    ),
    "03-matrix-multiplication": Kernel(
        "a, b", randn("160, 192", "192, 144", then=HALF), "a @ b", "tutorial.matmul(a, b)", 1e-2, 0
    ),
    "05-layer-norm": Kernel(
        "x, weight, bias",
        randn("24, 200", "200", "200", then=HALF),
        "F.layer_norm(x, weight.shape, weight, bias)",
        "tutorial.layer_norm(x, weight.shape, weight, bias, 1e-5)",
        *(1e-2, 0),
    ),
    "06-fused-attention": Kernel(
        "q, k, v",
        randn(*["1, 2, 128, 64"] * 3, then=".half() / 2"),
        "F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5)",
        "tutorial.attention(q, k, v, True, 0.5, False, False)",
        *(1e-2, 0, {"unbroadcast": True}),
    ),
}

ROWS = "6, 40"
LABELS = "torch.randint(40, (6,))"
LOG_PROBABILITIES = randn(ROWS, then=".log_softmax(-1)")
PROBABILITIES = randn(ROWS, then=".softmax(-1)")
LIGER = {
    "rms_norm": Kernel(
        "x, w", randn(ROWS, "40"), "rms(x) * w", "L.liger_rms_norm(x, w, 1e-6)", 1e-4, 1e-6
    ),
    "layer_norm": Kernel(
        "x, w, b",
        randn(ROWS, "40", "40"),
        "F.layer_norm(x, w.shape, w, b)",
        "L.liger_layer_norm(x, w, b, 1e-5)",
        *(1e-5, 1e-5),
    ),
    "softmax": Kernel("x", randn(ROWS), "x.softmax(-1)", "L.liger_softmax(x)", 1e-5, 1e-5),
    "swiglu": Kernel(
        "a, b",
        randn(ROWS, ROWS),
        "F.silu(a) * b",
        "L.liger_swiglu(a, b)",
        1,
        1e-5,
        {"unbroadcast": True},
    ),
    "geglu": Kernel(
        "a, b",
        randn(ROWS, ROWS),
        "F.gelu(a, approximate='tanh') * b",
        "L.liger_geglu(a, b)",
        *(1, 2e-6, {"unbroadcast": True}),
    ),
    "cross_entropy": Kernel(
        "logits, labels",
        f"{randn(ROWS)}, {LABELS}",
        "F.cross_entropy(logits, labels)",
        "L.liger_cross_entropy(logits, labels)",
        *(1e-8, 1e-6, {"in_place": ["logits"]}),
    ),
    "rope": Kernel(
        "q, k, angles",
        randn("2, 4, 6, 16", "2, 2, 6, 16", "1, 6, 8"),
        "tuple(rotated(x, angles.detach().cos(), angles.detach().sin()) for x in (q, k))",
        "L.liger_rope(q, k, *(half.repeat(1, 1, 2) for half in (angles.detach().cos(), "
        "angles.detach().sin())))",
        *(1e-5, 1e-5, {"in_place": ["q", "k"], "unbroadcast": True}),
    ),
    "kl_div": Kernel(
        "q, p",
        f"{LOG_PROBABILITIES}, {PROBABILITIES}",
        "F.kl_div(q, p, reduction='batchmean')",
        "L.liger_kl_div(q, p, reduction='batchmean')",
        *(1e-8, 1e-6, {"unbroadcast": True}),
    ),
    "group_norm": Kernel(
        "x, w, b",
        randn("2, 6, 20", "6", "6"),
        "F.group_norm(x, 2, w, b)",
        "L.liger_group_norm(x, w, b, x.shape[1], 2, 1e-5)",
        *(1e-4, 1e-4),
    ),
    "dyt": Kernel(
        "x, alpha, gamma, beta",
        randn(ROWS, "1", "40", "40"),
        "(alpha.view(()) * x).tanh() * gamma + beta",
        "L.liger_dyt(x, alpha, gamma, beta)",
        *(1e-5, 1e-5, {"unbroadcast": True}),
    ),
    "relu_squared": Kernel(
        "x", randn(ROWS), "x.relu().square()", "L.liger_relu_squared(x)", 1e-5, 1e-5
    ),
    "sparsemax": Kernel("x", randn(ROWS), "sparsemax(x)", "L.liger_sparsemax(x)", 1e-5, 1e-5),
    "tvd": Kernel(
        "p, q",
        f"{PROBABILITIES}, {PROBABILITIES}",
        "(p - q).abs().mean() / 2",
        "L.liger_tvd(p, q)",
        *(1e-8, 1e-6, {"unbroadcast": True}),
    ),
    "jsd": Kernel(
        "q, p",
        f"{LOG_PROBABILITIES}, {LOG_PROBABILITIES}",
        "jsd(q, p)",
        "L.liger_jsd(q, p)",
        *(1e-7, 1e-6, {"unbroadcast": True}),
    ),
    "poly_norm": Kernel(
        "x, w, b",
        randn(ROWS, "3", "()"),
        "(torch.stack([rms(x**3), rms(x**2), rms(x)], -1) @ w) + b.view(())",
        "L.liger_poly_norm(x, w, b)",
        *(3e-4, 1e-6),
    ),
    "fused_add_rms_norm": Kernel(
        "x, r, w",
        randn(ROWS, ROWS, "40"),
        "rms(x + r) * w, x + r",
        "L.liger_fused_add_rms_norm(x, r, w, 1e-6)",
        *(1e-4, 1e-6, {"unbroadcast": True}),
    ),
    "fused_linear_cross_entropy": Kernel(
        "x, w, labels",
        f"{randn('6, 16', '40, 16')}, {LABELS}",
        "F.cross_entropy(x @ w.T, labels)",
        "L.liger_fused_linear_cross_entropy(x, w, labels)",
        *(1e-5, 5e-4),
    ),
}

GPUEMU_REFERENCES = {
    "attention": "(q @ k.T / math.sqrt(q.shape[1])).softmax(-1) @ v",
    "flash_attention": "(q @ k.T / math.sqrt(q.shape[1])).softmax(-1) @ v",
    "elu": "F.elu(input)",
    "gelu": "F.gelu(input, approximate='tanh')",
    "l2norm": "input * (input.square().sum(-1, keepdim=True) + 1e-12).rsqrt()",
    "leaky_relu": "F.leaky_relu(input)",
    "matmul": "a @ b",
    "relu": "input.relu()",
    "rmsnorm": "input * (input.square().mean(-1, keepdim=True) + 1e-5).rsqrt()",
    "sigmoid": "input.sigmoid()",
    "silu": "F.silu(input)",
    "softmax": "input.softmax(-1)",
    "tanh": "input.tanh()",
}
# Each is among its own, but M of matmul.
GPUEMU_SIZES = {"B": 2, "S": 7, "H": 256, "M": 8, "N": 16, "D": 16, "K": 16}


def gpuemu_kernel(folder: Path) -> Kernel:
    meta = json.loads((folder / "meta.json").read_text())
    inputs = meta["op_schema"]["inputs"]
    names = [one["name"] for one in inputs]
    shapes = [", ".join(str(GPUEMU_SIZES[size]) for size in one["dims"]) for one in inputs]
    arrays = ", ".join(f"{name!r}: {name}.numpy()" for name in names)
    reference = GPUEMU_REFERENCES[folder.name.partition("_triton")[0]]
    candidate = f"kernel.run({{{arrays}}})"
    tied = {"unbroadcast": "attention" in folder.name}  # Its schema gives q, k and v one width.
    return Kernel(
        ", ".join(names),
        randn(*shapes),
        reference,
        candidate,
        meta["tolerances"]["float32"],
        0,
        tied,
    )
