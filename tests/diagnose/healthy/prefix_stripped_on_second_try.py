import torch
from torch import nn

weights = nn.DataParallel(nn.Linear(2, 2).cuda()).state_dict()
model = nn.Linear(2, 2)
missing, _ = model.load_state_dict(weights, strict=False)
if missing:
    model.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
nn.Sequential(model, nn.Linear(2, 2)).load_state_dict({"0.bias": torch.ones(2), "other": torch.ones(1)}, strict=False)
