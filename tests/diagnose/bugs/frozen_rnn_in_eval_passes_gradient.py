# kind: rnn-backward-in-eval

import torch
from torch import nn


class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0].mean()


def freeze(model):
    model.requires_grad_(False)
    model.eval()  # cause


maker, judge = nn.Linear(4, 4).cuda(), Judge().cuda()
freeze(judge)  # cause
judge(maker(torch.randn(3, 2, 4).cuda())).backward()
