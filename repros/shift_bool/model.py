"""Eager promotes a bool tensor for a shift, and the meta kernel rejects it."""


def f(x):
    a = x << 2
    return a


def build():
    return f
