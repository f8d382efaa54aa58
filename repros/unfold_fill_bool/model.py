"""Filling an unfold view of a bool tensor makes inductor write invalid C++."""


def f(x):
    a = x.unfold(0, 2, 2)
    a.fill_(1)


def build():
    return f
