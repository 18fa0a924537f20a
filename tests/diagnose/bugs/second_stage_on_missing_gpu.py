# kind: invalid-ordinal
# gpus: 1

from torch import nn


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2).cuda(0)
        self.second = nn.Linear(2, 2).cuda(1)  # cause


Split()
