import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def log_softmax(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=float("-inf")).to(tl.float32)
    shifted = x - tl.max(x, 0)
    tl.store(
        target + row * width + columns, shifted - tl.log(tl.sum(tl.exp(shifted), 0)), mask=inside
    )


class Model(nn.Module):
    def forward(self, x):
        return x.log_softmax(1)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        log_softmax[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
