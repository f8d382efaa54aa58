import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def transpose(source, target, height, width, row_stride, column_stride, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < height) & (columns < width)
    tile = tl.load(source + rows * row_stride + columns * column_stride, mask=inside)
    tl.store(target + columns * height + rows, tile, mask=inside)


class Model(nn.Module):
    def forward(self, x):
        return x.T.clone(memory_format=torch.contiguous_format)


class ModelNew(nn.Module):
    def forward(self, x):
        height, width = x.shape
        out = x.new_empty(width, height)
        transpose[(triton.cdiv(height, 32), triton.cdiv(width, 32))](
            x, out, height, width, *x.stride(), TILE=32
        )
        return out


def get_inputs(m=64, n=64):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
