# kind: input-not-moved

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def move(batch, device):
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}  # cause


def collate(items):
    return {"image": torch.stack([image for image, _ in items]), "boxes": [boxes for _, boxes in items]}


def box_loss(guesses, boxes):
    return sum(F.l1_loss(guess.expand_as(box), box) for guess, box in zip(guesses, boxes, strict=True))


model = nn.Linear(6, 4).cuda()
data = [(torch.randn(6), torch.rand(count, 4)) for count in (1, 2, 3, 2)]
for batch in DataLoader(data, batch_size=2, collate_fn=collate):
    batch = move(batch, "cuda")
    box_loss(model(batch["image"]), batch["boxes"])
