"""The last row lies in no window, so it should stay as it is."""


def f(x):
    a = x.unfold(0, 2, 2)
    a.add_(1)


def build():
    return f
