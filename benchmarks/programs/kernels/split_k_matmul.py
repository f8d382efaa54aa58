import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def split_k_matmul(left, right, target, height, width, depth, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.program_id(2) * TILE + tl.arange(0, TILE)
    a = tl.load(
        left + rows * depth + inner[None, :],
        mask=(rows < height) & (inner[None, :] < depth),
        other=0.0,
    )
    b = tl.load(
        right + inner[:, None] * width + columns,
        mask=(inner[:, None] < depth) & (columns < width),
        other=0.0,
    )
    product = tl.dot(a, b, input_precision="ieee").to(tl.float32)
    tl.atomic_add(
        target + rows * width + columns,
        product.to(target.dtype.element_ty),
        mask=(rows < height) & (columns < width),
    )


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


class ModelNew(nn.Module):
    def forward(self, a, b):
        (height, depth), width = a.shape, b.shape[1]
        out = a.new_zeros(height, width, dtype=torch.float32)
        grid = (triton.cdiv(height, 64), triton.cdiv(width, 64), triton.cdiv(depth, 64))
        split_k_matmul[grid](a.contiguous(), b.contiguous(), out, height, width, depth, TILE=64)
        return out.to(a.dtype)


def get_inputs(m=64, n=64, k=128):
    return [torch.rand(m, k), torch.rand(k, n)]


def get_init_inputs():
    return []
