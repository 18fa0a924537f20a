# kind: factory-without-device

import torch

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)  # cause


def normalise(images):
    return (images - MEAN) / 0.22


normalise(torch.rand(2, 3, 4, 4, device="cuda"))
