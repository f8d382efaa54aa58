import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def embedding(table, tokens, target, width, row_stride, column_stride, BLOCK: tl.constexpr):
    place = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(
        table + tl.load(tokens + place) * row_stride + columns * column_stride, mask=columns < width
    )
    tl.store(target + place * width + columns, row, mask=columns < width)


class Model(nn.Module):
    def forward(self, table, tokens):
        return nn.functional.embedding(tokens, table)


class ModelNew(nn.Module):
    def forward(self, table, tokens):
        width = table.shape[1]
        out = table.new_empty(len(tokens), width)
        embedding[(len(tokens), triton.cdiv(width, 64))](
            table, tokens.contiguous(), out, width, *table.stride(), BLOCK=64
        )
        return out


def get_inputs(m=8, n=64, k=32):
    return [torch.rand(k, n), torch.randint(k, (m,))]


def get_init_inputs():
    return []
