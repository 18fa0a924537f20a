# kind: input-not-moved
# after: https://github.com/schen149/sub-sentence-encoder/issues/1
import dataclasses

import torch
from torch import nn


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    spans: torch.Tensor

    def to(self, device):
        return Batch(self.tokens.to(device), self.spans)  # cause


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)

    def forward(self, batch):
        return (self.embed(batch.tokens) * batch.spans.unsqueeze(-1)).sum(1)


model = Pooler().cuda()
batches = [Batch(torch.randint(10, (2, 5)), torch.rand(2, 5)) for _ in range(2)]
for batch in batches:
    model(batch.to("cuda"))
