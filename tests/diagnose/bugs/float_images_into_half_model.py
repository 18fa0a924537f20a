# kind: dtype-mismatch
# after: https://github.com/timothybrooks/instruct-pix2pix/issues/23

import numpy as np
import torch
from torch import nn


def load(device):
    return nn.Sequential(nn.Conv2d(3, 4, 3)).to(device).half()  # cause


def preprocess(pixels, device):
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    return image.to(device).float() / 255  # cause


model = load("cuda")
model(preprocess(np.zeros((8, 8, 3), dtype=np.uint8), "cuda"))
