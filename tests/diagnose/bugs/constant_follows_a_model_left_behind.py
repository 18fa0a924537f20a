# kind: module-not-moved
import torch
from torch import nn


class Spline(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device
        self.knots = nn.Parameter(torch.rand(3, device=device))

    def forward(self, x):
        return torch.outer(x, torch.ones(3, device=self.device)) @ self.knots


fine = Spline("cuda")
coarse = Spline()  # cause
x = torch.randn(5, device="cuda")
print(fine(x) - coarse(x))
