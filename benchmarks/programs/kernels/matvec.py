import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def matvec(matrix, vector, target, height, width, row_stride, column_stride, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.full((TILE,), 0.0, tl.float32)
    for step in range(tl.cdiv(width, TILE)):
        columns = step * TILE + tl.arange(0, TILE)
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        tile = tl.load(
            matrix + rows[:, None] * row_stride + columns[None, :] * column_stride,
            mask=inside,
            other=0.0,
        )
        part = tl.load(vector + columns, mask=columns < width, other=0.0)
        total += tl.sum(tile.to(total.dtype) * part[None, :].to(total.dtype), 1)
    tl.store(target + rows, total, mask=rows < height)


class Model(nn.Module):
    def forward(self, matrix, vector):
        return matrix @ vector


class ModelNew(nn.Module):
    def forward(self, matrix, vector):
        out = matrix.new_empty(len(matrix))
        matvec[(triton.cdiv(len(out), 64),)](
            matrix, vector.contiguous(), out, *matrix.shape, *matrix.stride(), TILE=64
        )
        return out


def get_inputs(m=64, n=64):
    return [torch.rand(m, n), torch.rand(n)]


def get_init_inputs():
    return []
