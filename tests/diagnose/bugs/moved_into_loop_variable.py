# kind: discarded-move

import torch
from torch import nn

model = nn.Bilinear(3, 3, 1).cuda()


def score(inputs):
    for value in inputs.values():
        value = value.cuda()  # cause
    return model(**inputs)


score({"input1": torch.randn(2, 3), "input2": torch.randn(2, 3)})
