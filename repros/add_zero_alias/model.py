"""A sum is a new tensor, but inductor drops the addition of zero and returns its input."""


def f(x):
    a = x + 0
    return a


def build():
    return f
