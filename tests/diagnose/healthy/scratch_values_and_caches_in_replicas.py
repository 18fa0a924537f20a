import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.score = nn.LSTM(4, 4), nn.utils.spectral_norm(nn.Linear(4, 1))
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("scale", torch.ones(4))
        self.table, self.mask = torch.ones(4), None

    def pool(self, x):
        return (self.weights * x).sum(1)

    def forward(self, x):
        self.steps += 1
        self.table = self.table.to(x.device)
        self.scale = self.scale.to(x.dtype).to(x.device)
        if self.mask is None or len(self.mask) != x.size(1):
            self.mask = x.new_ones(x.size(1), 1)
        self.hidden = (x.new_zeros(1, len(x), 4),) * 2
        self.rnn.flatten_parameters()
        x, self.hidden = self.rnn(x.transpose(0, 1), self.hidden)
        x = x.transpose(0, 1) * self.mask * self.table
        self.weights = self.score(x).softmax(1)
        self.total = 0
        self.total += x.sum()
        try:
            device = next(self.parameters()).device
        except StopIteration:
            device = x.device
        return self.norm(self.pool(x)).to(device) + self.total


model = nn.DataParallel(Attention()).cuda()
model.name = "attention"
for rows in (8, 6):
    model(torch.randn(rows, 5, 4)).sum().backward()
