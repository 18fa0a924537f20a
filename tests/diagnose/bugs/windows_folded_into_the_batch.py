# kind: kernel-limit

import torch
from torch import nn


def pool_windows(pool, images):
    windows = images.reshape(-1, 1, 4, 4)  # cause
    return pool(windows)  # cause


pool_windows(nn.FractionalMaxPool2d(2, output_size=2), torch.rand(4, 512, 512).cuda())
