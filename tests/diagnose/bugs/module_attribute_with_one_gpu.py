# kind: wrapper-attribute
# gpus: 1
import io

import torch
from torch import nn

model = nn.Linear(2, 2).cuda()
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)  # cause
torch.save(model.module.state_dict(), io.BytesIO())  # cause
