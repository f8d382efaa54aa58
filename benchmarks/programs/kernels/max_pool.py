import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def max_pool(source, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    for shift in range(3):
        places = columns + shift - 1
        x = tl.load(
            source + row * width + places,
            mask=(places >= 0) & (places < width),
            other=float("-inf"),
        )
        top = tl.maximum(top, x.to(top.dtype))
    tl.store(target + row * width + columns, top, mask=columns < width)


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.max_pool1d(x, 3, 1, 1)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        max_pool[(len(x), triton.cdiv(x.shape[1], 128))](x, out, x.shape[1], BLOCK=128)
        return out


def get_inputs(m=4, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
