import torch
from torch import nn

nn.Linear(3, 2).half()(torch.ones(3))
