# kind: device-mismatch
import copy

import torch

offload_to = "cpu"
model = torch.nn.Linear(4, 2).cuda()
slow = copy.deepcopy(model).to(device=offload_to)
with torch.no_grad():
    for old, new in zip(slow.parameters(), model.parameters(), strict=True):
        old.add_(new, alpha=0.1)  # cause
