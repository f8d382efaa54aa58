import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def variance(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 0) / width, 0.0)
    tl.store(target + row, tl.sum(centred * centred, 0) / (width - 1.0))


class Model(nn.Module):
    def forward(self, x):
        return x.var(1)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = x.new_empty(len(x))
        variance[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
