# kind: checkpoint-device
import io

import torch
from torch import nn

file = io.BytesIO()
torch.save({"mean": torch.zeros(4, device="cuda:0")}, file)
file.seek(0)
device = torch.device("cuda:1")
model = nn.Linear(4, 2).to(device)
statistics = torch.load(file)  # cause
model(torch.randn(3, 4).to(device) - statistics["mean"])
