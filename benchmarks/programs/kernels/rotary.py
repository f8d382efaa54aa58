import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def rotary(source, angles, target, half, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < half
    angle = tl.load(angles + row * half + columns, mask=inside).to(tl.float32)
    first = tl.load(source + row * 2 * half + columns, mask=inside).to(tl.float32)
    second = tl.load(source + row * 2 * half + half + columns, mask=inside).to(tl.float32)
    tl.store(
        target + row * 2 * half + columns,
        first * tl.cos(angle) - second * tl.sin(angle),
        mask=inside,
    )
    tl.store(
        target + row * 2 * half + half + columns,
        first * tl.sin(angle) + second * tl.cos(angle),
        mask=inside,
    )


class Model(nn.Module):
    def forward(self, x, angles):
        first, second = x.unbind(1)
        return torch.stack(
            [
                first * angles.cos() - second * angles.sin(),
                first * angles.sin() + second * angles.cos(),
            ],
            1,
        )


class ModelNew(nn.Module):
    def forward(self, x, angles):
        assert x.shape[::2] == angles.shape
        x = x.contiguous()
        out = torch.empty_like(x)
        rotary[(len(x),)](
            x, angles.contiguous(), out, x.shape[2], BLOCK=triton.next_power_of_2(x.shape[2])
        )
        return out


def get_inputs(m=4, n=32):
    return [torch.rand(m, 2, n), torch.rand(m, n)]


def get_init_inputs():
    return []
