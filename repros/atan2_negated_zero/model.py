"""Recorded from a script by repromatrix."""

import torch


def f(x):
    return torch.atan2(x, -x)


def build():
    return f
