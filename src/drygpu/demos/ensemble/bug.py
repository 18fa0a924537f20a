"""A model keeps its heads in a plain list. It trains on the CPU and fails on a GPU."""

import torch
from torch import nn


class Ensemble(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Linear(8, 16)
        self.heads = [nn.Linear(16, 1) for _ in range(3)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.trunk(x).relu()
        return torch.stack([head(features) for head in self.heads]).mean(0)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Ensemble().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
x = torch.randn(64, 8, device=device)
for step in range(3):
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f} on {loss.device}")
