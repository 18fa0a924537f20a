import torch
from torch import nn

nn.DataParallel(nn.Linear(3, 2).cuda())(torch.ones(10, 5).cuda())
