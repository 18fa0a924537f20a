"""forward() uses a global device. It works on one GPU and fails under DataParallel on two."""

import torch
from torch import nn

DEVICE = torch.device("cuda:0")


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, clean: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(clean.shape, device=DEVICE)
        return self.net(clean + 0.1 * noise)


torch.manual_seed(0)
model = nn.DataParallel(Denoiser().to(DEVICE))
batch = torch.randn(16, 8, device=DEVICE)
loss = nn.functional.mse_loss(model(batch), batch)
loss.backward()
print(f"loss {loss.item():.3f} over {torch.cuda.device_count()} GPUs")
