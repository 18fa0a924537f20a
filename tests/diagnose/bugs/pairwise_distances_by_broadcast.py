# kind: out-of-memory
# memory: 64

import torch


def nearest(queries, keys):
    gaps = queries[:, None] - keys[None]  # cause
    return gaps.norm(dim=-1).argmin(1)


nearest(torch.randn(2048, 32).cuda(), torch.randn(2048, 32).cuda())
