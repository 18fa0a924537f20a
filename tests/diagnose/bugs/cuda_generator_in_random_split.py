# kind: generator-device
# after: https://github.com/pytorch/pytorch/issues/44714

import torch
from torch.utils.data import TensorDataset

device = torch.device("cuda")
data = TensorDataset(torch.randn(10, 2))
generator = torch.Generator(device=device).manual_seed(0)  # cause
train, validation = torch.utils.data.random_split(data, [8, 2], generator=generator)
