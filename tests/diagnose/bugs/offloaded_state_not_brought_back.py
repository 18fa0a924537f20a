# kind: device-mismatch

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()
opt = torch.optim.Adam(model.parameters())


def offload():
    for state in opt.state.values():
        for k in ("exp_avg", "exp_avg_sq"):
            state[k] = state[k].to("cpu")


for _ in range(2):
    model(torch.ones(3, 4).cuda()).sum().backward()
    opt.step()  # cause
    offload()
