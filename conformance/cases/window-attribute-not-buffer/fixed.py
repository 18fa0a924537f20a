import math

import torch
import torch.nn as nn


class FrameEnergy(nn.Module):
    def __init__(self, frame=32, hop=16):
        super().__init__()
        self.frame, self.hop = frame, hop
        ramp = torch.arange(frame) * (2 * math.pi / frame)
        self.register_buffer("taper", 0.5 - 0.5 * torch.cos(ramp))

    def forward(self, wave):
        frames = wave.unfold(-1, self.frame, self.hop)
        frames = frames * self.taper
        return frames.pow(2).mean(-1).log1p()


torch.manual_seed(0)
model = nn.Sequential(FrameEnergy(), nn.Linear(15, 2)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    wave = torch.randn(6, 256).cuda()
    is_speech = torch.randint(2, (6,)).cuda()
    loss = nn.functional.cross_entropy(model(wave), is_speech)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("ok", loss.item())
