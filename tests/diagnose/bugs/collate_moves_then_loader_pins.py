# kind: must-be-on-cpu

import torch
from torch.utils.data import DataLoader


def collate(rows):
    return torch.stack(rows).to("cuda")  # cause


loader = DataLoader(list(torch.randn(4, 2)), batch_size=2, collate_fn=collate, pin_memory=True)  # cause
next(iter(loader))
