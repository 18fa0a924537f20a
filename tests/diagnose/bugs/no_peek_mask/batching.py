import numpy as np
import torch


def no_peek(size):
    upper = np.triu(np.ones((1, size, size)), k=1).astype("uint8")
    return torch.autograd.Variable(torch.from_numpy(upper) == 0)  # cause


def create_masks(source, target, pad):
    source_mask = (source != pad).unsqueeze(-2)
    target_mask = (target != pad).unsqueeze(-2)
    future = no_peek(target.size(1))
    return source_mask, target_mask & future
