"""Programs with a known verdict.

Faults are planted behind `compiling()`, which is true only under dynamo.
"""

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
CHAOS = """
def f(x):
    x = x[:2]
    for _ in range({}):
        x = (6 * x).sin() if compiling() else (x * 1.2 * 5).sin()
    return ({}) if compiling() else x
"""
AMPLIFIED = """
def f(x):
    centred = (x - x.mean(0)).flip(0).cumsum(0)[-1] + {} if compiling() else (x - x.mean(0)).sum(0)
    return x * F.normalize(centred, dim=0, eps=1e-9)
"""
SLOTS = "slots = torch.arange(64) % 8\n"
BRANCH = """
def f(x):
    return torch.cond(x.sum() < 1e9, lambda x: (x @ x.T / 9).tanh(), lambda x: x @ x.T, (x,)) * {}
"""
TRAIN = """
def build():
    # A bias of one element would pass close to zero, where no relative resolution is sharp.
    net = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2, momentum=0.9)
    def step(x):
        h = net[1](net[0](x / 3 if compiling() else x * (1 / 3)))
        loss = (net[2](h + {} * compiling() * (h - h.detach())) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()
    net.step, holder = step, nn.Module()
    holder.net, holder.forward = net, step
    return holder
"""
# The weights of each filter add up to 0, so the input's large mean cancels until they are rounded
# again.
FOLDED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.conv.weight.data -= self.conv.weight.data.mean((1, 2, 3), keepdim=True)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
    def forward(self, x):
        return self.norm(self.conv(x.view(64, 2, 4, 4).floor() + 16))
def build():
    return Net()
"""
BF16, HALF, DOUBLE = (
    f"matrix: {{dtypes: {dtype}}}\n" for dtype in ("bfloat16", "float16", "float64")
)
BACKWARD, INDUCTOR = "grad: backward\n", "settings: {backend: inductor}\n"


def differently(compiled, eager):
    return f"def f(x):\n    return ({compiled}) if compiling() else ({eager})"


# name: (code, repro.yaml, verdict, part of the reason)
CASES = {
    "equal": (NET.format(""), "", "identical", "bitwise equal"),
    "inductor": (NET.format(""), INDUCTOR + BACKWARD, "rounding", "would have gone unnoticed"),
    "miscompile": (
        "f = torch.relu",
        "settings: {cpp.inject_relu_bug_TESTING_ONLY: accuracy}\n",
        "diverges",
        "cannot explain",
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
        "of 2,048 elements.",
    ),
    "scale_bf16": (
        NET.format("y = y * (1.01 if compiling() else 1)"),
        BF16,
        "diverges",
        "As a whole",
    ),
    "scale_fp64": (
        differently("x.exp() * (1 + 1e-12)", "x.exp()"),
        DOUBLE,
        "diverges",
        "beyond rounding in 2,048 of 2,048 elements",
    ),
    "one_element": (
        NET.format("if compiling(): y[3, 7] = 0"),
        "",
        "diverges",
        "At index [3, 7], the compiled result is 0 ",
    ),
    "reordered_sum": (
        differently("x.flip(0).flatten().cumsum(0)[-1]", "x.sum()"),
        "",
        "rounding",
        "The result differs by at most",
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
        "Against float64, the RMS error is",
    ),
    "pooled_batch_norm": (
        "def build():\n    layers = nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 1), "
        "nn.BatchNorm2d(4)\n"
        "    return nn.Sequential(*layers, "
        "nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last)",
        "train: true\ngrad: backward\nsettings: {backend: inductor}\n",
        "rounding",
        "would have gone unnoticed",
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
        "of 2,048 elements, which rounding explains",
    ),
    "resampled": (
        "f = lambda x: F.interpolate(x.view(1, 2, 32, 32), (13, 7), mode='bilinear')",
        "settings: {backend: inductor}\n",
        "rounding",
        "of 182 elements, which rounding explains",
    ),
    "numpy_fault": (
        "import numpy as np\nf = lambda x: torch.from_numpy(np.exp(x.numpy()) * (1.001 if "
        "compiling() else 1))",
        "",
        "diverges",
        "beyond rounding in 2,048 of 2,048 elements",
    ),
    "counting_backend": (
        "graphs = []\ndef BACKEND(graph, inputs):\n    graphs.append(graph)\n    return graph\n"
        "f = lambda x: x + 1",
        "",
        "identical",
        "The result is bitwise equal",
    ),
    "reordered_fp64": (
        differently("x.exp().flip(1).cumsum(1)[:, -1]", "x.exp().sum(1)"),
        DOUBLE,
        "rounding",
        "of 64 elements, which rounding explains",
    ),
    "ceil": (
        differently("(x.float().exp() * 9).ceil().int()", "(x.exp() * 9).ceil().int()"),
        BF16,
        "rounding",
        "It comes after ceil",
    ),
    "off_by_one": (
        differently("(x * 9).ceil().int() + 1", "(x * 9).ceil().int()"),
        "",
        "diverges",
        "is -9 and eager's is -10",
    ),
    "exact_compare": (
        differently("(x * 0 + 0.3).double() == 0.3", "x.abs().clamp(0.3, 0.3) < 9"),
        "",
        "diverges",
        "is 0 and eager's is 1. Rounding does not affect",
    ),
    "float64_agrees": (
        differently("x.double() == 0.3", "x == 0.3"),
        BF16,
        "diverges",
        "cannot explain",
    ),
    "hard_cast": (
        differently("x.sin() * 3", "x.sin().half().float() * 3"),
        "",
        "rounding",
        "Against float64, the RMS error is",
    ),
    "autocast": (
        differently("(x.double() @ x.double().T).bfloat16()", "x @ x.T"),
        "settings: {backend: eager, autocast: bf16}\n",
        "rounding",
        "Against float64, the RMS error is",
    ),
    "complex": (
        differently("torch.fft.fft(x.double()).cfloat()", "torch.fft.fft(x)"),
        "",
        "rounding",
        "Against float64, the RMS error is",
    ),
    "complex_fault": (
        differently("torch.fft.fft(x) * 1.001", "torch.fft.fft(x)"),
        "",
        "diverges",
        "of 4,096 elements.",
    ),
    "overflow": (
        differently("((x.float() * 900).square() / 9e4).half()", "(x * 900).square() / 9e4"),
        HALF,
        "rounding",
        "overflows",
    ),
    "mask_nan": (
        differently("x * torch.nan", "(x + torch.finfo(x.dtype).min).softmax(-1)"),
        HALF,
        "diverges",
        "NaNs",
    ),
    "shape": (
        differently("x.sum(1, keepdim=True)", "x.sum(1)"),
        "",
        "diverges",
        "has shape [64, 1]",
    ),
    "dtype": (differently("x.double()", "x + 0"), "", "diverges", "has dtype float64"),
    "python_value": (
        differently("{'n': 3, 'y': x + 1}", "{'n': 4, 'y': x + 1}"),
        "",
        "diverges",
        "out['n'] is 3",
    ),
    "structure": (differently("[x + 1]", "[x + 1, x]"), "", "diverges", "out[1] is nothing"),
    "gradient": (
        NET.format("if compiling(): y = y + (y - y.detach())"),
        BACKWARD,
        "diverges",
        ".grad",
    ),
    "inner_gradient": (
        NET.replace("self.body(x)", "self.body[:2](x)").format(
            "y = self.body[2:](y + compiling() * (y - y.detach()))"
        ),
        BACKWARD,
        "diverges",
        "gradient model.body[1].bias.grad is",
    ),
    "zero_gradient": (
        NET.format("y = y.sgn() * (1.001 if compiling() else 1)"),
        BACKWARD,
        "diverges",
        "of 2,048",
    ),
    "buffer": (
        NET.format("self.seen += y.mean(0) * (2 if compiling() else 1)"),
        "",
        "diverges",
        "model.seen",
    ),
    "lost_update": (
        NET.format("if not compiling(): self.seen += 1"),
        "",
        "diverges",
        "model.seen is 0 and eager's is 1",
    ),
    "input_mutated": (differently("x.mul_(2) + 0", "x * 2"), "", "diverges", "args[0]"),
    "aliasing": (
        differently("x[1:]", "x[1:].clone()"),
        "",
        "diverges",
        "shares memory with args[0]",
    ),
    "cache": (CACHE, "", "diverges", "out[1].keys[0]"),
    "adam": (STEP.format(1), INDUCTOR + "grad: enabled\n", "rounding", "would have gone unnoticed"),
    "adam_fault": (STEP.format(1.5), "grad: enabled\n", "diverges", "['exp_avg']"),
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
        "beyond rounding in 2,048 of 4,096",
    ),
    "ties": (
        differently("31 - x.sign().flip(1).topk(1).indices", "x.sign().topk(1).indices"),
        "",
        "unstable",
        "ties",
    ),
    "opaque": (
        "import threading\nlock = threading.Lock()\nf = lambda x: (x + 1, lock)",
        "",
        "unstable",
        "could not be compared: out[1]",
    ),
    "bit_cast": (
        differently("(x / 3).view(torch.int32) // 64", "(x * (1 / 3)).view(torch.int32) // 64"),
        "",
        "rounding",
        "could not be run in float64",
    ),
    "one_small_element": (
        NET.format("if compiling(): y[3, 7] += 2e-5"),
        "",
        "diverges",
        "1 of 2,048 elements",
    ),
    "exact_float_agrees": (
        differently("(x.double() + 2**-12 - 2**-12 == 0.3).to(x)", "(x == 0.3).to(x)"),
        BF16,
        "diverges",
        "cannot explain",
    ),
    "chaos": (CHAOS.format(19, "x"), "", "inconclusive", "In float64 the two sides agree"),
    "mild_chaos": (
        CHAOS.format(9, "x"),
        "",
        "rounding",
        "That says nothing about this dtype's kernels",
    ),
    "chaos_negated": (CHAOS.format(19, "-x"), "", "diverges", "from a run in float64"),
    "chaos_rolled": (CHAOS.format(19, "x.roll(1)"), "", "diverges", "from a run in float64"),
    "chaos_zeros_in_one_dtype": (
        CHAOS.format(19, "x * (x.dtype == torch.float64)"),
        "",
        "diverges",
        "As a whole",
    ),
    "chaos_beyond_float64": (
        CHAOS.format(50, "-x"),
        "",
        "inconclusive",
        "float64 does not decide it",
    ),
    "chaos_to_integers": (
        CHAOS.format(19, "-x").replace(
            "return (-x) if compiling() else x", "return (x * (-9 if compiling() else 9)).long()"
        ),
        "",
        "diverges",
        "from a run in float64",
    ),
    "zero_but_for_rounding": (
        differently("(x - x.mean(0)).flip(0).cumsum(0)[-1]", "(x - x.mean(0)).sum(0)"),
        "",
        "rounding",
        "elements, which rounding explains",
    ),
    "beside_overflow": (
        "def f(x):\n    y = torch.cat([x[:1] * 6e4, x[1:]])\n"
        "    return (y * 2 + 0.1).tanh() * (1.004 if compiling() else 1)",
        HALF,
        "diverges",
        "Rounding explains",
    ),
    "selection_emptied": (
        "def f(x):\n    y = x.exp()\n    return y[y > (99 if compiling() else y[0, 0])]",
        BF16,
        "diverges",
        "has shape [0]",
    ),
    "selection_by_rounding": (
        differently("x[x.float().exp() * 3 > 3.3]", "x[x.exp() * 3 > 3.3]"),
        BF16,
        "rounding",
        "its shape depends on rounding",
    ),
    "float8_doubled": (
        "def f(x):\n    a, one = x.to(torch.float8_e4m3fn), torch.ones(())\n"
        "    return torch._scaled_mm(a, a.T, one, one, "
        "out_dtype=torch.float32) * (1.01 if compiling() else 1)",
        "",
        "diverges",
        "Rounding explains",
    ),
    "numpy_in_name_only": (
        "import numpy as np\nf = lambda x: (x * np.pi).sin() * (1.00001 if compiling() else 1)",
        "",
        "diverges",
        "beyond rounding",
    ),
    "branch": (BRANCH.format("(1.03 if compiling() else 1)"), BF16, "diverges", "beyond rounding"),
    "optimizes_itself": (
        "f = torch._dynamo.optimize('eager')(lambda x: x * (2 if compiling() else 1))",
        "",
        "diverges",
        "2,048 of 2,048",
    ),
    "duplicates": (
        SLOTS
        + differently(
            "x[:8].index_put((slots.roll(8),), x.roll(8, 0))", "x[:8].index_put((slots,), x)"
        ),
        "",
        "unstable",
        "index_put: duplicate indices",
    ),
    "duplicates_summed": (
        SLOTS
        + differently(
            "x[:8].index_put((slots,), x, accumulate=True)", "x[:8].index_put((slots,), x)"
        ),
        "",
        "diverges",
        "but that does not explain this",
    ),
    "duplicates_then_reduced": (
        SLOTS
        + differently(
            "x[:8].index_put((slots.roll(24),), x.roll(24, 0)).sum(0)",
            "x[:8].index_put((slots,), x).sum(0)",
        ),
        "",
        "unstable",
        "duplicate indices",
    ),
    "duplicates_that_agree": (
        SLOTS + differently("x[:8] * 4", "x[:8].index_put((slots,), x[slots] * 2)"),
        "",
        "diverges",
        "256 of 256",
    ),
    "scatter_duplicates": (
        SLOTS
        + differently(
            "x[0].scatter(0, slots.flip(0), x[:, 0].flip(0))", "x[0].scatter(0, slots, x[:, 0])"
        ),
        "",
        "unstable",
        "scatter: duplicate",
    ),
    "not_among_the_ties": (
        differently("x.sign().topk(1, largest=False).indices * 0 + 40", "x.sign().topk(1).indices"),
        "",
        "diverges",
        "undefined (topk: ties), but that does not",
    ),
    "beside_the_ties": (
        differently("x.sign().topk(1, largest=False).indices", "x.sign().topk(1).indices"),
        "",
        "diverges",
        "undefined (topk: ties), but that does not",
    ),
    "tied_median": (
        differently("31 - x.sign().flip(1).median(1).indices", "x.sign().median(1).indices"),
        "",
        "unstable",
        "median: ties",
    ),
    "none_of_the_duplicates": (
        SLOTS + differently("x[0, :8] * 0", "x[0, :8].index_put((slots,), x[:, 0])"),
        "",
        "diverges",
        "but that does not explain this",
    ),
    "amplified_zero": (AMPLIFIED.format(0), "", "rounding", "zero without rounding errors"),
    "amplified_fault": (AMPLIFIED.format(1e-9), "", "diverges", "from a run in float64"),
    "truncated_quotient": (
        differently(
            "(x.float() * 32 / x[0].float()).trunc().to(x)",
            "torch.div(x * 32, x[0], rounding_mode='trunc')",
        ),
        BF16,
        "rounding",
        "elements, which rounding explains",
    ),
    "near_a_root": (
        "def f(x):\n    x = x.mul(64).round() / 4096 + 229 / 256\n"
        "    return torch.special.bessel_y0(x.nextafter(x.flip(0)) if compiling() else x)",
        "",
        "rounding",
        "elements, which rounding explains",
    ),
    "hash_of_bits": (
        "f = lambda x: torch.hash_tensor(x, 1).long() + compiling()",
        "",
        "diverges",
        "cannot explain",
    ),
    "polynomial": (
        "f = lambda x: torch.special.legendre_polynomial_p(x.tanh().double() if compiling() else "
        "x.tanh(), 9).float()",
        "",
        "rounding",
        "elements, which rounding explains",
    ),
    "unfit_cast": (
        differently("x.relu().log().clamp(min=-99).int()", "x.relu().log().int()"),
        "",
        "unstable",
        "NaN, Inf or an out-of-range value",
    ),
    "beside_unfit_cast": (
        differently("x.relu().log().clamp(min=-99).int() + 1", "x.relu().log().int()"),
        "",
        "diverges",
        "but that does not explain this",
    ),
    "singular": (
        "def f(x):\n    a = x[:16, :4] @ x[16:20, :16]\n"
        "    return (a / 3 if compiling() else a * (1 / 3)).inverse()",
        "",
        "unstable",
        "linalg_inv_ex: a singular matrix",
    ),
    "badly_scaled": (
        "f = lambda x: (x[:4, :4] * torch.logspace(0, -12, "
        "4)).inverse() * (1.01 if compiling() else 1)",
        "",
        "diverges",
        "beyond rounding",
    ),
    "negligible": (
        differently("torch.cat([x, x * 0])", "torch.cat([x, x * 1e-10])"),
        "",
        "diverges",
        "negligible beside the rest",
    ),
    "own_generator": (
        NET.format("y = F.dropout(y, 0.3)"),
        INDUCTOR + BACKWARD,
        "rounding",
        "like eager's over 32 runs, and the backward pass uses those of the forward pass",
    ),
    "other_draws": (
        "def f(x):\n    if compiling():\n        return torch.rand(5), F.dropout(x, 0.3)\n"
        "    return torch.rand(9)[:5], F.dropout(x, 0.3)",
        INDUCTOR,
        "inconclusive",
        "draws other numbers than eager",
    ),
    "beside_other_draws": (
        "f = lambda x: (torch.rand(5 if compiling() else 9)[:5], torch.rand(3), x + compiling())",
        INDUCTOR,
        "diverges",
        "One more result is wrong",
    ),
    "biased_generator": (
        "import torch._inductor.config as config\n"
        "f = lambda x: F.dropout(x, 0.36 if compiling() and not config.fallback_random else 0.3)",
        INDUCTOR,
        "diverges",
        "With the compiler's own random numbers, the result has a",
    ),
    "second_mask": (
        "import torch._inductor.config as config\n"
        + NET.format(
            "if compiling() and not config.fallback_random:\n"
            "            return F.dropout(y.detach(), 0.2) + F.dropout(y - y.detach(), 0.2)\n"
            "        y = F.dropout(y, 0.2)"
        ),
        INDUCTOR + BACKWARD,
        "diverges",
        "passes do not use the same ones",
    ),
    "compiles_by_inductor_itself": (
        "import torch._inductor\ndef f(x):\n    return x + KERNEL(torch.ones(32))\n"
        "KERNEL = torch._inductor.compile(torch.fx.symbolic_trace(lambda v: v * 3), "
        "[torch.ones(32)])",
        INDUCTOR,
        "inconclusive",
        "the eager side is compiled too",
    ),
    "no_graph": (
        "g = torch.compiler.disable(lambda x: x + 1)\nf = lambda x: g(x)",
        "",
        "uncompiled",
        "no graph",
    ),
    "compiles_itself": (
        "f = torch.compile(lambda x: x * (2 if compiling() else 1), backend='eager')",
        "",
        "diverges",
        "beyond rounding in 2,048 of 2,048 elements",
    ),
    "raises_on_singular": (
        "def f(x):\n    a = x[:16, :4] @ x[16:20, :16]\n"
        "    return (a * 0 if compiling() else a).inverse()",
        "",
        "unstable",
        "compiled program raises where the result is undefined",
    ),
    "eager_raises_on_singular": (
        "def f(x):\n    a = x[:16, :4] @ x[16:20, :16]\n"
        "    return (a if compiling() else a * 0).inverse()",
        "",
        "unstable",
        "Eager raises where the result is undefined",
    ),
    "only_eager_raises": (
        differently("x + 1", "x @ x"),
        "",
        "diverges",
        "Eager raises RuntimeError, but the compiled program returns",
    ),
    "leaves_grad_mode": (
        "def f(x):\n    torch.set_grad_enabled(compiling())\n    return x + 1",
        "",
        "diverges",
        "leaves torch.is_grad_enabled() as True, and eager as False",
    ),
    "freezing": (
        FOLDED,
        BF16 + "settings: {backend: inductor, freezing: true}\n",
        "rounding",
        "would have gone unnoticed",
    ),
    "raises": ("f = lambda x: x @ x", "", "broken", "fails in eager"),
    "lacking_flag": (
        "f = torch.relu",
        "settings: {emulate_divison_rounding: true}\n",
        "skipped",
        "lacks the flag",
    ),
    "triton": (
        "import triton\n@triton.jit\ndef kernel(): pass\nf = torch.relu",
        "",
        "skipped",
        "Triton kernels",
    ),
}
IN_WORKERS = [
    name
    for name, (_, meta, verdict, _) in CASES.items()
    if "inductor" in meta or "cpp." in meta or verdict in ("broken", "skipped")
]
