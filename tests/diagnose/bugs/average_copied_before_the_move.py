# kind: module-not-moved
# after: https://github.com/huggingface/pytorch-image-models/issues/2127
import copy

import torch
from torch import nn


class Average:
    def __init__(self, model):
        self.model = copy.deepcopy(model).eval()  # cause

    @torch.no_grad()
    def update(self, model):
        for mine, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            mine.lerp_(theirs, 0.01)


model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
average = Average(model)  # cause
model.cuda()
average.update(model)
