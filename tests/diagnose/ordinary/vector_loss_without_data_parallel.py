import torch
from torch import nn

nn.Linear(3, 2).cuda()(torch.ones(3).cuda()).backward()
