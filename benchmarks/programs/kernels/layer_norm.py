import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def layer_norm(source, weight, bias, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(source + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 0) / width, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / width + 1e-5)
    y = scaled * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(target + row * width + columns, y, mask=inside)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x)


class ModelNew(Model):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        layer_norm[(len(x),)](
            x,
            self.norm.weight,
            self.norm.bias,
            out,
            x.shape[1],
            BLOCK=triton.next_power_of_2(x.shape[1]),
        )
        return out


def get_inputs(m=4):
    return [torch.rand(m, 96)]


def get_init_inputs():
    return [96]
