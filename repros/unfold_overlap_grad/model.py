"""Each element should get the sum of the gradients of all the windows that hold it."""


def f(x):
    a = x + 2
    b = a.unfold(-1, 3, 1)
    return b


def build():
    return f
