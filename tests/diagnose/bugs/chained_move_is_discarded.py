# kind: discarded-move

import torch


class Anchors:
    def __init__(self):
        self.grid = torch.rand(4, 2)

    def to(self, device):
        self.grid.to(device)  # cause
        return self

    def match(self, boxes):
        return torch.cdist(boxes, self.grid)


Anchors().to("cuda").match(torch.rand(3, 2).cuda())
