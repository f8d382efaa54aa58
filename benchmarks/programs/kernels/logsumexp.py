import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def logsumexp(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=float("-inf")).to(tl.float32)
    top = tl.max(x, 0)
    tl.store(target + row, top + tl.log(tl.sum(tl.exp(x - top), 0)))


class Model(nn.Module):
    def forward(self, x):
        return x.logsumexp(1)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = x.new_empty(len(x))
        logsumexp[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
