# kind: factory-without-device
import collections
import random

import torch
from torch import nn

Transition = collections.namedtuple("Transition", "state reward")


class Replay:
    def __init__(self):
        self.items = collections.deque(maxlen=100)

    def push(self, state, reward):
        self.items.append(Transition(state, reward))

    def sample(self, count):
        return Transition(*zip(*random.sample(list(self.items), count), strict=True))


net, replay = nn.Linear(4, 1).cuda(), Replay()
for step in range(8):
    state = torch.randn(1, 4, device="cuda")
    reward = torch.tensor([float(step)])  # cause
    replay.push(state, reward)
batch = replay.sample(4)
wanted = net(torch.cat(batch.state)).squeeze(1) * 0.9 + torch.cat(batch.reward)
