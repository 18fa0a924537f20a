# kind: wrapper-prefix
import io

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, parallel):
        super().__init__()
        features = nn.Linear(2, 2)
        self.features = nn.DataParallel(features) if parallel else features  # cause


file = io.BytesIO()
torch.save(Net(True).state_dict(), file)  # cause
file.seek(0)
Net(False).load_state_dict(torch.load(file))
