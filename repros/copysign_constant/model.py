"""Recorded from a script by repromatrix."""

import torch


def f(x):
    return torch.copysign(x, -0.0)


def build():
    return f
