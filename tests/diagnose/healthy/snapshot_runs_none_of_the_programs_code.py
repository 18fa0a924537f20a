import traceback

import torch
from torch import nn

calls = []


class Touchy(dict):
    def __getattribute__(self, name):
        calls.append(name)
        return super().__getattribute__(name)

    def __iter__(self):
        calls.append("iter")
        return super().__iter__()


class Lazy:
    @property
    def value(self):
        calls.append("value")

    def __getattr__(self, name):
        calls.append(name)

    def __repr__(self):
        calls.append("repr")
        return "Lazy"


def fail(*held):
    return torch.ones(2) + torch.ones(2).cuda()


loop = [Touchy(a=1), Lazy(), torch.eye(2).to_sparse(), nn.LazyLinear(2), 10**5000]
loop.append(loop)
try:
    fail(*loop)
except RuntimeError:
    traceback.format_exc()
assert calls == []
