"""After the write, functionalization gives the base other strides, in which it cannot be flattened."""


def f(x, y):
    a = x.mT
    b = x.view(-1)
    a.masked_fill_(y > 1, 0)
    b.add_(1)


def build():
    return f
