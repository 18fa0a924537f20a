import logging
import sys
import traceback

import torch
from torch import nn


def mismatch():
    return torch.ones(2) + torch.ones(2).cuda()


try:
    mismatch()
except RuntimeError:
    traceback.print_exc()
try:
    mismatch()
except RuntimeError:
    logging.exception("going on")


class Fixed(nn.Linear):
    def forward(self, x):
        return super().forward(x.to("cuda:0"))


try:
    nn.DataParallel(Fixed(2, 2).cuda())(torch.ones(4, 2))
except RuntimeError:
    print("one GPU will do")
try:
    mismatch()
except RuntimeError:
    sys.exit(0)
