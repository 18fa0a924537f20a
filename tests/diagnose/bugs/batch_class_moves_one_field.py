# kind: input-not-moved

import dataclasses

import torch
from torch import nn


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return Batch(self.x.to(device), self.y)  # cause


net = nn.Linear(4, 3).cuda()
for batch in [Batch(torch.ones(2, 4), torch.zeros(2).long())]:
    batch = batch.to("cuda")
    nn.functional.cross_entropy(net(batch.x), batch.y)
