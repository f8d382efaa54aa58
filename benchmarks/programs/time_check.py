"""Time `check` on warm models: eager is the median of 11 calls, and `check` is its second, so its
kernels are built.
"""

import json
import statistics
import timeit

import repromatrix
import timm
import torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
small = torch.nn.Sequential(
    torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256), torch.nn.Linear(256, 10)
)
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)


def measure(name: str, model: torch.nn.Module, x: torch.Tensor, backward: bool) -> None:
    def eager() -> None:
        out = model(x)
        if backward:
            out.sum().backward()
            model.zero_grad()

    def second(**options: object) -> float:
        def run() -> None:
            verdicts.add(repromatrix.check(model, (x,), backward=backward, **options).verdict)

        return timeit.repeat(run, "import gc; gc.enable()", number=1, repeat=2)[1]

    verdicts = set[str]()
    with torch.set_grad_enabled(backward):
        once = statistics.median(timeit.repeat(eager, number=1, repeat=11))
        seconds = second(), second(candidate=torch.compile(model))
    print(json.dumps([name, backward, once, *seconds, ", ".join(sorted(verdicts))]), flush=True)


for backward in (False, True):
    measure("two layers, 64 x 256", small, torch.randn(64, 256), backward)
measure("ResNet-18, one 224 x 224 image", resnet.eval(), torch.randn(1, 3, 224, 224), False)
measure("distilgpt2, 32 tokens", gpt.eval(), torch.randint(50_000, (1, 32)), False)
