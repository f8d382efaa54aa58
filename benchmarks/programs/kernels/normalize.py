import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def normalize(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(
        target + row * width + columns, x / tl.maximum(tl.sqrt(tl.sum(x * x, 0)), 1e-6), mask=inside
    )


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x, dim=1, eps=1e-6)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        normalize[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
