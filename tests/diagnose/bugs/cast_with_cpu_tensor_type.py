# kind: hardcoded-device
# after: https://github.com/luo3300612/image-captioning-DLCT/issues/29

import torch
from torch import nn


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 4)

    def step(self, previous):
        return self.words(previous).sum(1)


def beam_search(model, start):
    chosen = start.type(torch.LongTensor)  # cause
    for _ in range(3):
        chosen = model.step(chosen).argmax(-1, keepdim=True)


beam_search(Captioner().cuda(), torch.ones(2, 1, device="cuda"))
