# kind: factory-without-device

import torch


def step():
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


try:
    step()
except RuntimeError:
    raise ValueError("step 0 failed") from None
