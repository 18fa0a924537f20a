# kind: factory-without-device

import torch


class StepFailed(Exception):
    pass


def step():
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


try:
    step()
except RuntimeError as error:
    raise StepFailed("step 0") from error
