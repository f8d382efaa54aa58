"""Recorded from a script by repromatrix."""

import torch


def f(x, y):
    return 1 / torch.minimum(x, y)


def build():
    return f
