# kind: invalid-ordinal

import torch
from torch import nn

CONFIG = {"gpus": [0, 1, 2, 3]}  # cause


def wrap(model, config):
    return nn.DataParallel(model.cuda(), device_ids=config["gpus"])  # cause


wrap(nn.Linear(2, 2), CONFIG)(torch.randn(8, 2))
