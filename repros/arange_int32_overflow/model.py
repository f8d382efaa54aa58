"""Recorded from a script by repromatrix."""

import torch


def f(x):
    return x + torch.arange(11, device=x.device) * torch.tensor([10**9], device=x.device)


def build():
    return f
