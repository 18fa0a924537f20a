# kind: factory-without-device

import traceback

import torch


def train():
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


try:
    train()
except RuntimeError as error:
    traceback.print_exc()
    raise SystemExit(1) from error
