# kind: factory-without-device

import torch


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        scale = torch.ones(gradient.shape[-1])  # cause
        return gradient * scale


Straight.apply(torch.randn(3, 4, device="cuda", requires_grad=True)).sum().backward()
