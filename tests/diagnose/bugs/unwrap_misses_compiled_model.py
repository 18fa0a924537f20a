# kind: incomplete-unwrap

import torch
from torch import nn


def bare(model):
    return model.module if isinstance(model, nn.DataParallel) else model  # cause


model = torch.compile(nn.DataParallel(nn.Linear(2, 2).cuda()), backend="eager")
state = bare(model).state_dict()
nn.Linear(2, 2).load_state_dict(state)
