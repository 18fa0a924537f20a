# kind: factory-without-device

import torch


def make(kind):
    if kind == "a":
        m = torch.zeros(3)  # cause
    else:
        m = torch.ones(3)
        m[0] = 0
    return m * 2 + 1


def f(x, kind):
    return x + make(kind)


f(torch.ones(3).cuda(), "a")
