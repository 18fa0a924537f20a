# kind: invalid-ordinal
# gpus: 4
import os

import torch
from torch import nn


def choose(gpu):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)  # cause
    return torch.device("cuda", gpu)  # cause


device = choose(2)
nn.Linear(2, 2).to(device)
