import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def cumsum(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(target + row * width + columns, tl.cumsum(x, 0), mask=inside)


class Model(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        cumsum[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
