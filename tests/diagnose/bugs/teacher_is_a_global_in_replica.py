# kind: replica-uses-original

import torch
from torch import nn

teacher = nn.Linear(4, 4).cuda()  # cause


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return (self.layer(x) - teacher(x)).pow(2)  # cause


nn.DataParallel(Student().cuda())(torch.randn(4, 4).cuda())
