# kind: dtype-not-on-cuda

import torch
import torch.nn.functional as F


def dilate(mask):
    kernel = torch.ones(1, 1, 3, 3, dtype=mask.dtype, device=mask.device)  # cause
    return F.conv2d(mask, kernel, padding=1) > 0  # cause


dilate(torch.randint(2, (1, 1, 4, 4)).cuda())
