# kind: input-not-moved

import torch
from torch import nn
from torch.utils.data import DataLoader


def to_device(batch, device):
    for key in ("ids", "labels"):  # cause
        batch[key] = batch[key].to(device)  # cause
    return batch


embed = nn.Embedding(9, 3).cuda()
rows = [{"ids": torch.randint(9, (5,)), "mask": torch.ones(5), "labels": 1} for _ in range(4)]
for batch in DataLoader(rows, batch_size=2):
    batch = to_device(batch, "cuda")
    pooled = (embed(batch["ids"]) * batch["mask"][..., None]).sum(1)
