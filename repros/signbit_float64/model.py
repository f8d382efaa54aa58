"""Recorded from a script by repromatrix."""

import torch


def f(x):
    return torch.signbit(x)


def build():
    return f
