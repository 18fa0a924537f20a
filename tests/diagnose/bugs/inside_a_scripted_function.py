# kind: factory-without-device

import torch


@torch.jit._script.script  # torch 2.16 dropped the public name
def shifted(x, offset):
    return x + offset


offset = torch.ones(4)  # cause
shifted(torch.ones(4).cuda(), offset)
