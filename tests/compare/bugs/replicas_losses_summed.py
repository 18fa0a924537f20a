# alone: under DataParallel
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 2))

    def forward(self, x, y):
        return F.mse_loss(self.layers(x), y)[None]


dataset = TensorDataset(torch.randn(32, 6), torch.randn(32, 2))
model = nn.DataParallel(Model().cuda())
optimizer = torch.optim.Adam(model.parameters())
for x, y in DataLoader(dataset, batch_size=4 * torch.cuda.device_count(), shuffle=True):
    optimizer.zero_grad()
    loss = model(x.cuda(), y.cuda()).sum()  # bug
    # fix: loss = model(x.cuda(), y.cuda()).mean()
    loss.backward()
    optimizer.step()
