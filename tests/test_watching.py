"""Live calls, in this process.

`wrong()` is true only on the side that stands for the compiled one.
"""

import contextlib
import types

import pytest
from repromatrix.core.jobs import Moment, ScriptSpec, Tally, WatchScript
from repromatrix.core.judge import judge

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch")]
HEADER = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\nx = torch.randn(64, 32)\n"
NET = (
    "net = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1), "
    "nn.Linear(32, 4))\n"
)
TRAIN = f"""{NET}optimizer = torch.optim.AdamW(net.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
def f(x):
    h = net(x / 3 if wrong() else x * (1 / 3))
    return h, (h + FAULT * wrong() * (h - h.detach())).square().mean()
f = compiled(f)
for _ in range(3):
    logits, loss = f(x)
    (loss + f(x + 1)[1] + 0.1 * logits.std() + net[0].weight.sum()).backward()
    optimizer.step()
    schedule.step()
result = [*net.state_dict().values(), net[0].weight.grad, torch.rand(1)]
"""
DUAL = """from torch.autograd import forward_ad
f = compiled(lambda x: x.sin() + x.detach() if wrong() and FAULT else x.sin() + x)
with forward_ad.dual_level():
    y = f(forward_ad.make_dual(x.requires_grad_() * 2, torch.ones_like(x)))
    tangent = forward_ad.unpack_dual(y).tangent
tangent.sum().backward()
"""
# The gradient of this cube is always right. With a fault, the gradient of that gradient is not.
PENALTY = """class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, faulty):
        context.save_for_backward(x)
        context.faulty = faulty
        return x**3
    @staticmethod
    def backward(context, given):
        (x,) = context.saved_tensors
        return (FAULT if context.faulty else given * (3 * x * x)), None
w = torch.full((32,), 0.5, requires_grad=True)
y = compiled(lambda x: Cube.apply(x * w, wrong()))(x.requires_grad_())
(slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
(y.sum() + slope.square().sum()).backward()
"""
DRAWS = """def f(x):
    a, b = torch.rand_like(x), torch.rand_like(x)
    return x * b + a if wrong() else x * a + b
"""
# By name: the script, the verdict of its worst call, and a part of the reason.
CASES = {
    "equal": ("compiled(torch.sin)(x)", "identical", "bitwise equal"),
    "reordered": (
        "compiled(lambda x: (x.flip(1) if wrong() else x).exp().sum(1))(x)",
        "rounding",
        "would have gone unnoticed",
    ),
    "second_call": (
        "f = compiled(lambda x, n: x + n * wrong())\nf(x, 0), f(x, 1)",
        "diverges",
        "call 2 (<lambda>, from",
    ),
    "training": (TRAIN.replace("FAULT", "0"), "rounding", "would have gone unnoticed"),
    "gradient": (TRAIN.replace("FAULT", "0.001"), "diverges", "the backward pass of compiled call"),
    "gradient_of_an_intermediate": (
        "w = torch.ones(32, requires_grad=True)\n"
        "compiled(lambda h: h.mul_(2) + wrong() * (h - h.detach()))(x * w).sum().backward()",
        "diverges",
        "args[0].grad",
    ),
    "tangent": (DUAL.replace("FAULT", "False"), "identical", "bitwise equal"),
    "wrong_tangent": (DUAL.replace("FAULT", "True"), "diverges", "out.tangent is"),
    "second_order": (PENALTY.replace("FAULT", "given * (3 * x * x)"), "identical", "bitwise equal"),
    "wrong_second_order": (
        PENALTY.replace("FAULT", "given * (3 * x * x.detach())"),
        "diverges",
        ".grad is",
    ),
    "lost_cotangent_term": (
        PENALTY.replace("FAULT", "given.detach() * (3 * x * x)"),
        "diverges",
        "the cotangent of",
    ),
    "lost_second_order": (
        PENALTY.replace("FAULT", "(given * (3 * x * x)).detach()").replace("x * w", "x"),
        "diverges",
        "has no graph despite create_graph=True",
    ),
    "second_backward_pass": (
        "y = compiled(lambda x: torch.stack([x.sum(), "
        "(x + wrong() * (x - x.detach())).sum()]))(x.requires_grad_())\n"
        "y[0].backward(retain_graph=True)\ny[1].backward()",
        "diverges",
        "args[0].grad",
    ),
    "called_in_backward": (
        "f = compiled(lambda g: g + wrong())\ny = x.requires_grad_() * 2\ny.register_hook(f)\n"
        "y.sum().backward()",
        "diverges",
        "eager's is 1",
    ),
    "clock": (
        "import time\nfrom time import perf_counter as now\ndef f(x):\n    start = now()\n"
        "    time.sleep(0.1 * wrong())\n"
        "    return torch.stack([x.sum(), torch.tensor(round(now() - start, 1))]), "
        "now() - start > 0.05\n"
        "compiled(f)(x)",
        "unstable",
        "it depends on the time",
    ),
    "fault_in_an_unseeded_number": (
        "import os\n"
        "compiled(lambda x: float(x.sum()) + int.from_bytes(os.urandom(4), "
        "'big') / 2**32 + 99 * wrong())(x)",
        "diverges",
        "result is",
    ),
    "fault_beside_a_clock": (
        "import time\ncompiled(lambda x: torch.stack([x.sum() + wrong(), "
        "torch.tensor(time.perf_counter())]))(x)",
        "diverges",
        "At index [0], the compiled result",
    ),
    "some_gradients": (
        "a, b = x.clone().requires_grad_(), x.clone().requires_grad_()\n"
        "torch.autograd.grad(compiled(lambda a, b: (a * b).sin() + b)(a, b).sum(), a)",
        "identical",
        "bitwise equal",
    ),
    "checkpointed": (
        f"{NET}from torch.utils.checkpoint import checkpoint\n"
        "checkpoint(compiled(net), x, use_reentrant=False).sum().backward()",
        "identical",
        "bitwise equal",
    ),
    "whole_step": (
        f"{NET}optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)\n"
        "def step():\n    optimizer.zero_grad()\n    (net(x).sum() * (1.01 if wrong() "
        "else 1)).backward()\n"
        "    optimizer.step()\ncompiled(step)()",
        "diverges",
        "of net[",
    ),
    "captured_list": (
        "log = []\ncompiled(lambda x: log.append(1) if not wrong() else None)(x)",
        "diverges",
        "log[0]",
    ),
    "order": (
        "recent = dict(a=1, b=2)\ncompiled(lambda: "
        "None if wrong() else recent.update(a=recent.pop('a')))()",
        "diverges",
        "str(list(recent)) is ['a', 'b'] and eager's is ['b', 'a']",
    ),
    "closure": (
        "def make(n=0):\n    def f():\n        nonlocal n\n        n += 1 + wrong()\n"
        "    return f\ncompiled(make())()",
        "diverges",
        "n is 2 and eager's is 1",
    ),
    "class_attribute": (
        "class Counter:\n    calls = 0\n    def __call__(self):\n"
        "        Counter.calls += 1 + wrong()\n"
        "compiled(Counter())()",
        "diverges",
        "Counter.calls is 2",
    ),
    "new_global": (
        "def f():\n    global made\n    made = 1 + wrong()\ncompiled(f)()",
        "diverges",
        "made is 2",
    ),
    "grad_mode": (
        "with torch.enable_grad():\n    compiled(lambda: "
        "torch.set_grad_enabled(not wrong()) and 1)()",
        "diverges",
        "torch.is_grad_enabled() as False",
    ),
    "under_autocast": (
        "with torch.autocast('cpu'), torch.inference_mode():\n    compiled(lambda x: x @ x.T)(x)",
        "identical",
        "bitwise equal",
    ),
    "raises": (
        "try:\n    compiled(lambda: 1 / (not wrong()))()\nexcept Exception: pass",
        "crashes",
        "ZeroDivision",
    ),
    "does_not_raise": (
        "compiled(lambda: 1 / wrong())()",
        "diverges",
        "Eager raises ZeroDivisionError, but",
    ),
    "other_exception": (
        "def f():\n    raise (KeyError if wrong() else ValueError)\ntry:\n    compiled(f)()\n"
        "except Exception: pass",
        "diverges",
        "Eager raises ValueError, but the compiled program raises KeyError",
    ),
}
UNJUDGED = {
    (
        "numbers = (n for n in range(9))\nassert compiled(lambda: next(numbers))() == 0"
    ): "it uses a generator",
    (
        "torch.autograd.functional.jacobian(compiled(torch.sin), x[0], vectorize=True)"
    ): "its gradients cannot be read",
    "torch.vmap(compiled(torch.sin))(x)": "a transform of torch.func",
    "def f(x):\n    h = x * 2\n    h.register_hook(lambda g: g * 3)\n    return h.sin()\n"
    "compiled(f)(x.requires_grad_()).sum().backward()": "as a hook's does",
}


def watched(code, **ways):
    from repromatrix.engine.scripts.watcher import Watcher
    from repromatrix.engine.sides.generated import GeneratedCode
    from repromatrix.engine.torch_private.compiled_object import CompiledObject
    from repromatrix.engine.torch_private.entry_points import name_of

    log = types.SimpleNamespace(tally=Tally(), moment=Moment(), compiling=contextlib.nullcontext)
    log.save = log.mark = lambda: None
    job = WatchScript(ScriptSpec("", ""), settings={"fallback_random": True}, **ways)
    watcher, inside = Watcher(job, log, GeneratedCode(None)), types.ModuleType("inside")

    def compiled(eager):
        def call(*args):
            inside.now = True
            try:
                return eager(*args)
            finally:
                inside.now = False

        return watcher.wrap(CompiledObject(eager, name_of(eager)), call)

    namespace = {
        "__name__": "__main__",
        "compiled": compiled,
        "wrong": types.MethodType(is_inside, inside),
    }
    inside.now = False
    exec(compile(HEADER + code, "case.py", "exec"), namespace)
    return log.tally, namespace


def is_inside(module):
    return module.now


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_of_a_live_call(name):
    code, verdict, reason = CASES[name]
    tally = watched(code)[0]
    assert not tally.unjudged
    found = judge(tally.worst)
    assert found.verdict == verdict, found.reason
    assert reason in f"{tally.worst.place} {found.reason}"


@pytest.mark.parametrize("code", UNJUDGED, ids=UNJUDGED.values())
def test_a_call_that_cannot_be_judged_says_why_and_still_runs(code):
    assert UNJUDGED[code] in watched(code)[0].unjudged[0]


def test_a_watched_program_gets_the_very_results_that_it_would_have(torch):
    seen, unseen = (
        watched(CASES["training"][0], judges=judges)[1]["result"] for judges in (True, False)
    )
    assert all(map(torch.equal, seen, unseen))


def test_given_eagers_numbers_a_program_goes_as_it_does_in_eager(torch):
    code = (
        "y = compiled(lambda x: x / 3 if wrong() else x * (1 / 3))(x.requires_grad_())\n"
        "y.backward(x.detach())"
    )
    for substitutes in (False, True):
        found = watched(code, substitutes=substitutes)[1]
        third = found["x"] * (1 / 3)
        assert [torch.equal(found["y"], third), torch.equal(found["x"].grad, third)] == [
            substitutes
        ] * 2
