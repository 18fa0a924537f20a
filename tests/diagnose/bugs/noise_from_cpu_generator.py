# kind: generator-device

import torch


class Sampler:
    def __init__(self, seed):
        self.random = torch.Generator().manual_seed(seed)  # cause

    def next_token(self, logits):
        return torch.multinomial(logits.softmax(-1), 1, generator=self.random)


Sampler(0).next_token(torch.randn(2, 5, device="cuda"))
