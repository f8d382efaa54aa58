import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def hardswish(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, mask=places < count).to(tl.float32)
    tl.store(
        target + places, x * tl.minimum(tl.maximum(x + 3.0, 0.0), 6.0) / 6.0, mask=places < count
    )


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.hardswish(x)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        hardswish[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), BLOCK=512)
        return out


def get_inputs(m=8, n=128):
    return [torch.rand(m, n)]


def get_init_inputs():
    return []
