import torch

DEVICE = torch.device("cuda:0")
