import torch
import torch.nn as nn


def future_positions(length, device):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


class CausalAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.scale = width**-0.5

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        hidden = future_positions(x.size(1), x.device)
        scores = q @ k.transpose(1, 2) * self.scale
        scores = scores.masked_fill(hidden, float("-inf"))
        return scores.softmax(-1) @ v


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(30, 16), CausalAttention(16), nn.Linear(16, 30)).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
text = torch.randint(30, (4, 9)).to("cuda")
for _ in range(3):
    logits = model(text[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("ok", loss.item())
