import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def cross_entropy(logits, labels, target, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + columns, mask=columns < width, other=float("-inf")).to(
        tl.float32
    )
    top = tl.max(x, 0)
    chosen = tl.load(logits + row * width + tl.load(labels + row)).to(tl.float32)
    tl.store(target + row, tl.log(tl.sum(tl.exp(x - top), 0)) + (top - chosen))


class Model(nn.Module):
    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels, reduction="none")


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        out = logits.new_empty(len(logits))
        block = triton.next_power_of_2(logits.shape[1])
        cross_entropy[(len(logits),)](
            logits.contiguous(), labels.contiguous(), out, logits.shape[1], BLOCK=block
        )
        return out


def get_inputs(m=8, n=64):
    return [torch.rand(m, n), torch.randint(n, (m,))]


def get_init_inputs():
    return []
