"""polygamma_ is taken for a custom operator, which functionalization refuses."""


def f(x):
    x.polygamma_(1)


def build():
    return f
