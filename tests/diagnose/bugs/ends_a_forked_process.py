# kind: factory-without-device

import torch


def work(rank):
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


torch.multiprocessing.start_processes(work, start_method="fork")
