# kind: factory-without-device

from concurrent.futures import ThreadPoolExecutor

import torch


def shift(x):
    offset = torch.ones(2)  # cause
    return x + offset


with ThreadPoolExecutor(1) as pool:
    pool.submit(shift, torch.ones(2).cuda()).result()
