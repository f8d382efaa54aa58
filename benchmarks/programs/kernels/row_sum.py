import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def row_sum(source, target, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for step in range(tl.cdiv(width, BLOCK)):
        columns = step * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(
            source + row * row_stride + columns * column_stride, mask=columns < width, other=0.0
        )
        total = total + x.to(total.dtype)
    tl.store(target + row, tl.sum(total, 0))


class Model(nn.Module):
    def forward(self, x):
        return x.sum(1)


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x))
        row_sum[(len(x),)](x, out, x.shape[1], *x.stride(), BLOCK=128)
        return out


def get_inputs(m=4, n=256):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
