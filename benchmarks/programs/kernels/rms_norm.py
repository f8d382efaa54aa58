import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def rms_norm(source, weight, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    scaled = x * tl.rsqrt(tl.sum(x * x, 0) / width + 1e-6)
    tl.store(
        target + row * width + columns, scaled * tl.load(weight + columns, mask=inside), mask=inside
    )


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * self.weight


class ModelNew(Model):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rms_norm[(len(x),)](
            x, self.weight, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1])
        )
        return out


def get_inputs(m=4):
    return [torch.rand(m, 96)]


def get_init_inputs():
    return [96]
