import torch

try:
    torch.ones(2) + torch.ones(2).cuda()
except RuntimeError:
    print({}["fallback"])
