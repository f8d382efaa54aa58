import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def mse_loss(left, right, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(left + places, mask=places < count, other=0.0).to(tl.float32)
    b = tl.load(right + places, mask=places < count, other=0.0).to(tl.float32)
    tl.atomic_add(target, tl.sum((a - b) * (a - b), 0))


class Model(nn.Module):
    def forward(self, a, b):
        return (a - b).square().mean()


class ModelNew(nn.Module):
    def forward(self, a, b):
        assert a.shape == b.shape
        total = a.new_zeros((), dtype=torch.float32)
        mse_loss[(triton.cdiv(a.numel(), 256),)](
            a.contiguous(), b.contiguous(), total, a.numel(), BLOCK=256
        )
        return (total / a.numel()).to(a.dtype)


def get_inputs(m=8, n=128):
    return [torch.rand(m, n), torch.rand(m, n)]


def get_init_inputs():
    return []
