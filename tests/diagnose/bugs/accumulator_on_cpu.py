# kind: factory-without-device

import torch


class Confusion:
    def __init__(self, classes):
        self.classes = classes
        self.reset()

    def reset(self):
        self.table = torch.zeros(self.classes, self.classes, dtype=torch.long)  # cause

    def add(self, guess, truth):
        pairs = truth * self.classes + guess
        self.table += torch.bincount(pairs, minlength=self.classes**2).view(self.classes, -1)


meter = Confusion(3)
meter.add(torch.randint(3, (9,)).cuda(), torch.randint(3, (9,)).cuda())
