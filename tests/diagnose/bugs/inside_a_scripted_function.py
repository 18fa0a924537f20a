# kind: factory-without-device

import torch


@torch.jit.script
def shifted(x, offset):
    return x + offset


offset = torch.ones(4)  # cause
shifted(torch.ones(4).cuda(), offset)
