# kind: rnn-backward-in-eval

import torch
from torch import nn


def load():
    model = nn.LSTM(4, 4).cuda()
    return model.eval()  # cause


x = torch.randn(5, 1, 4, device="cuda", requires_grad=True)
load()(x)[0].sum().backward()
