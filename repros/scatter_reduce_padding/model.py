"""Recorded from a script by repromatrix."""

import torch


def f(x, bias, index):
    source = (x + bias).expand(index.shape)
    return torch.zeros(1, 1, device=x.device).scatter_reduce(0, index, source, "sum")


def build():
    return f
