import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def add_bias(source, bias, target, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + row * row_stride + columns * column_stride, mask=columns < width)
    tl.store(
        target + row * width + columns,
        x + tl.load(bias + columns, mask=columns < width),
        mask=columns < width,
    )


class Model(nn.Module):
    def forward(self, x, bias):
        return x + bias


class ModelNew(nn.Module):
    def forward(self, x, bias):
        assert bias.shape == x.shape[1:]
        out = x.new_empty(x.shape)
        add_bias[(len(x), triton.cdiv(len(bias), 128))](
            x, bias.contiguous(), out, len(bias), *x.stride(), BLOCK=128
        )
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n), torch.rand(n)]


def get_init_inputs():
    return []
