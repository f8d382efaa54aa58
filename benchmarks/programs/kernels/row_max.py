import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def row_max(source, target, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.full((BLOCK,), float("-inf"), tl.float32)
    for step in range(tl.cdiv(width, BLOCK)):
        columns = step * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(
            source + row * row_stride + columns * column_stride,
            mask=columns < width,
            other=float("-inf"),
        )
        total = tl.maximum(total, x.to(total.dtype))
    tl.store(target + row, tl.max(total, 0))


class Model(nn.Module):
    def forward(self, x):
        return x.amax(1)


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x))
        row_max[(len(x),)](x, out, x.shape[1], *x.stride(), BLOCK=128)
        return out


def get_inputs(m=4, n=256):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
