"""Programs with a known verdict. Faults are planted behind `compiling()`, which is true only under dynamo."""

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))
        self.register_buffer("seen", torch.zeros(32))
    def forward(self, x):
        y = self.body(x)
        {}
        return y
def build():
    return Net()
"""
STEP = """
def build():
    holder = nn.Linear(32, 4)
    optimizer = torch.optim.AdamW(holder.parameters(), lr=0.01)
    def step(x):
        (holder(x).square().mean() * ({} if compiling() else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return step
"""
CACHE = (
    "class Cache: ...\ndef f(x):\n    cache = Cache()\n"
    "    cache.keys = [x * (0 if compiling() else 1)]\n    return x + 1, cache"
)
BF16, HALF, DOUBLE = (f"matrix: {{dtypes: {dtype}}}\n" for dtype in ("bfloat16", "float16", "float64"))
BACKWARD, INDUCTOR = "grad: backward\n", "settings: {backend: inductor}\n"


def differently(compiled, eager):
    return f"def f(x):\n    return ({compiled}) if compiling() else ({eager})"


# name: (code, repro.yaml, verdict, part of the reason)
CASES = {
    "equal": (NET.format(""), "", "identical", "bitwise equal"),
    "inductor": (NET.format(""), INDUCTOR + BACKWARD, "rounding", "could hide"),
    "miscompile": (
        "f = torch.relu",
        "settings: {cpp.inject_relu_bug_TESTING_ONLY: accuracy}\n",
        "diverges",
        "cannot move",
    ),
    "bad_cpp": (
        "f = torch.relu",
        "settings: {cpp.inject_relu_bug_TESTING_ONLY: compile_error}\n",
        "crashes",
        "CppCompileError",
    ),
    "scale_fp32": (
        NET.format("y = y * (1.0001 if compiling() else 1)"),
        "",
        "diverges",
        "of 2,048 elements are beyond rounding",
    ),
    "scale_bf16": (NET.format("y = y * (1.01 if compiling() else 1)"), BF16, "diverges", "as a whole"),
    "scale_fp64": (
        differently("x.exp() * (1 + 1e-12)", "x.exp()"),
        DOUBLE,
        "diverges",
        "2,048 of 2,048 elements are beyond",
    ),
    "one_element": (NET.format("if compiling(): y[3, 7] = 0"), "", "diverges", "element [3, 7] of out is 0"),
    "reordered_sum": (
        differently("x.flip(0).flatten().cumsum(0)[-1]", "x.sum()"),
        "",
        "rounding",
        "out differs by at most",
    ),
    "numpy": (
        "import numpy as np\nf = lambda x: torch.from_numpy((np.exp(x.numpy()) * 1.7).cumsum(1))",
        "",
        "rounding",
        "NumPy",
    ),
    "equal_terms": (
        "def f(x):\n    terms = x[:1].expand(200, 32).contiguous()\n"
        "    return sum(terms.unbind()) if compiling() else terms.sum(0)",
        "",
        "rounding",
        "eager is nearer to float64",
    ),
    "pooled_batch_norm": (
        "def build():\n    layers = nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)\n"
        "    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last)",
        "train: true\ngrad: backward\nsettings: {backend: inductor}\n",
        "rounding",
        "could hide",
    ),
    "attention_gradient": (
        "def build():\n    value = nn.Parameter(torch.randn(1, 2, 32, 32))\n    def f(x):\n"
        "        q = x.view(1, 2, 32, 32) * 4\n"
        "        y = F.scaled_dot_product_attention(q, q.flip(2) * 4, value, is_causal=True)\n"
        "        return y + (y - y.detach()) * (0.05 * compiling())\n    return f",
        f"{BF16}grad: backward\n",
        "diverges",
        "grad",
    ),
    "rounded_for_one_use": (
        "def f(x):\n    y = x.float().exp() if compiling() else x.exp()\n"
        "    return (y - x.exp().amax(1, keepdim=True)).to(x.dtype)",
        BF16,
        "rounding",
        "of 2,048 elements of out differ",
    ),
    "resampled": (
        "f = lambda x: F.interpolate(x.view(1, 2, 32, 32), (13, 7), mode='bilinear')",
        "settings: {backend: inductor}\n",
        "rounding",
        "of 182 elements of out differ",
    ),
    "numpy_fault": (
        "import numpy as np\nf = lambda x: torch.from_numpy(np.exp(x.numpy()) * (1.001 if compiling() else 1))",
        "",
        "diverges",
        "2,048 of 2,048 elements are beyond",
    ),
    "counting_backend": (
        "graphs = []\ndef BACKEND(graph, inputs):\n    graphs.append(graph)\n    return graph\nf = lambda x: x + 1",
        "",
        "identical",
        "the one observed result",
    ),
    "reordered_fp64": (
        differently("x.exp().flip(1).cumsum(1)[:, -1]", "x.exp().sum(1)"),
        DOUBLE,
        "rounding",
        "of 64 elements of out differ",
    ),
    "ceil": (
        differently("(x.float().exp() * 9).ceil().int()", "(x.exp() * 9).ceil().int()"),
        BF16,
        "rounding",
        "flips the ceil",
    ),
    "off_by_one": (
        differently("(x * 9).ceil().int() + 1", "(x * 9).ceil().int()"),
        "",
        "diverges",
        "is -9, eager gives -10",
    ),
    "exact_compare": (
        differently("(x * 0 + 0.3).double() == 0.3", "x.abs().clamp(0.3, 0.3) < 9"),
        "",
        "diverges",
        "is 0, eager gives 1, rounding cannot move it",
    ),
    "float64_agrees": (differently("x.double() == 0.3", "x == 0.3"), BF16, "diverges", "cannot move"),
    "hard_cast": (differently("x.sin() * 3", "x.sin().half().float() * 3"), "", "rounding", "nearer to float64"),
    "autocast": (
        differently("(x.double() @ x.double().T).bfloat16()", "x @ x.T"),
        "settings: {backend: eager, autocast: bf16}\n",
        "rounding",
        "compiled is nearer to float64",
    ),
    "complex": (
        differently("torch.fft.fft(x.double()).cfloat()", "torch.fft.fft(x)"),
        "",
        "rounding",
        "compiled is nearer to float64",
    ),
    "complex_fault": (
        differently("torch.fft.fft(x) * 1.001", "torch.fft.fft(x)"),
        "",
        "diverges",
        "of 4,096 elements are beyond",
    ),
    "overflow": (
        differently("((x.float() * 900).square() / 9e4).half()", "(x * 900).square() / 9e4"),
        HALF,
        "rounding",
        "overflows",
    ),
    "mask_nan": (differently("x * torch.nan", "(x + torch.finfo(x.dtype).min).softmax(-1)"), HALF, "diverges", "NaNs"),
    "shape": (differently("x.sum(1, keepdim=True)", "x.sum(1)"), "", "diverges", "has shape [64, 1]"),
    "dtype": (differently("x.double()", "x + 0"), "", "diverges", "has dtype float64"),
    "python_value": (differently("{'n': 3, 'y': x + 1}", "{'n': 4, 'y': x + 1}"), "", "diverges", "out['n'] is 3"),
    "structure": (differently("[x + 1]", "[x + 1, x]"), "", "diverges", "out[1] is nothing"),
    "gradient": (NET.format("if compiling(): y = y + (y - y.detach())"), BACKWARD, "diverges", ".grad"),
    "buffer": (NET.format("self.seen += y.mean(0) * (2 if compiling() else 1)"), "", "diverges", "model.seen"),
    "lost_update": (NET.format("if not compiling(): self.seen += 1"), "", "diverges", "model.seen is 0, eager gives 1"),
    "input_mutated": (differently("x.mul_(2) + 0", "x * 2"), "", "diverges", "args[0]"),
    "aliasing": (differently("x[1:]", "x[1:].clone()"), "", "diverges", "shares memory with args[0]"),
    "cache": (CACHE, "", "diverges", "out[1].keys[0]"),
    "adam": (STEP.format(1), INDUCTOR + "grad: enabled\n", "rounding", "could hide"),
    "adam_fault": (STEP.format(1.5), "grad: enabled\n", "diverges", "['exp_avg']"),
    "dropout": (NET.format("y = F.dropout(y, 0.3)"), INDUCTOR, "rounding", "float64"),
    "uninitialised": (
        differently("torch.cat([x, x * 7])", "torch.cat([x, torch.empty_like(x)])"),
        "",
        "unstable",
        "uninitialised",
    ),
    "beside_uninitialised": (
        differently("torch.cat([-x, x])", "torch.cat([x, torch.empty_like(x)])"),
        "",
        "diverges",
        "2,048 of 4,096 elements are beyond",
    ),
    "ties": (differently("31 - x.sign().flip(1).topk(1).indices", "x.sign().topk(1).indices"), "", "unstable", "ties"),
    "opaque": (
        "import threading\nlock = threading.Lock()\nf = lambda x: (x + 1, lock)",
        "",
        "unstable",
        "not observed: out[1]",
    ),
    "bit_cast": (
        differently("(x / 3).view(torch.int32) // 64", "(x * (1 / 3)).view(torch.int32) // 64"),
        "",
        "rounding",
        "no float64 run",
    ),
    "no_graph": ("g = torch.compiler.disable(lambda x: x + 1)\nf = lambda x: g(x)", "", "uncompiled", "no graph"),
    "compiles_itself": (
        "f = torch.compile(lambda x: x * (2 if compiling() else 1), backend='eager')",
        "",
        "diverges",
        "2,048 of 2,048 elements are beyond",
    ),
    "raises": ("f = lambda x: x @ x", "", "broken", "fails in eager"),
    "lacking_flag": ("f = torch.relu", "settings: {emulate_divison_rounding: true}\n", "skipped", "lacks the flag"),
    "triton": ("import triton\n@triton.jit\ndef kernel(): pass\nf = torch.relu", "", "skipped", "Triton kernels"),
}
IN_WORKERS = [
    name
    for name, (_, meta, verdict, _) in CASES.items()
    if "inductor" in meta or "cpp." in meta or verdict in ("broken", "skipped")
]
