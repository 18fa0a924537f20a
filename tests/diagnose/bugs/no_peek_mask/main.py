# kind: factory-without-device
# after: https://github.com/SamLynnEvans/Transformer/issues/27

import torch
from batching import create_masks


def train(batches, device):
    for source, target in batches:
        source, target = source.to(device), target.to(device)
        print(create_masks(source, target[:, :-1], pad=0))


train([(torch.randint(9, (2, 5)), torch.randint(9, (2, 5)))], "cuda")
