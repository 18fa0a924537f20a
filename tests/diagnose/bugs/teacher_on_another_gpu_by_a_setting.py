# kind: input-not-moved

import dataclasses

import torch
from torch import nn


@dataclasses.dataclass
class Config:
    device: str = "cuda:0"
    teacher_device: str = "cuda:1"


cfg = Config()
student = nn.Linear(4, 2).to(cfg.device)
teacher = nn.Linear(4, 2).to(cfg.teacher_device)
x = torch.ones(3, 4).to(cfg.device)
loss = (student(x) - teacher(x)).sum()  # cause
