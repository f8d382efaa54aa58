"""The two inputs share their memory, and the view is made again from the wrong tensor."""


def f(x, y):
    a = x[1:]
    y.add_(1)
    return a


def build():
    return f
