# kind: factory-without-device

import torch
from torch import nn


def keep_confident(boxes, scores):
    return boxes[scores > 0.5]


model = nn.Linear(4, 1).cuda()
boxes = torch.rand(6, 4)  # cause
scores = model(boxes.cuda()).sigmoid().squeeze(1)  # cause
keep_confident(boxes, scores)
