# kind: module-not-moved

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())

    def forward(self, x):
        return self.body(x)


def predict(model, images, device):
    return model(images.to(device))


model = Net()  # cause
model.eval()
predict(model, torch.rand(1, 3, 5, 5), torch.device("cuda"))
