# kind: device-assert

import torch
from torch import nn


class Vocabulary:
    def __init__(self, words):
        self.ids = {word: i for i, word in enumerate(words)}

    def add(self, word):
        self.ids[word] = len(self.ids)  # cause

    def encode(self, text):
        return torch.tensor([self.ids[word] for word in text.split()])


vocabulary = Vocabulary(["a", "b", "c"])
embed = nn.Embedding(len(vocabulary.ids), 4).cuda()  # cause
vocabulary.add("<pad>")  # cause
print(embed(vocabulary.encode("a b <pad>").cuda()).sum().item())
