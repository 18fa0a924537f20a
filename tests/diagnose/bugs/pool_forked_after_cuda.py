# kind: cuda-after-fork

import multiprocessing

import torch


def score(seed):
    return torch.full((2,), seed).cuda().sum().item()


if __name__ == "__main__":
    print(torch.ones(1).cuda())  # cause
    with multiprocessing.get_context("fork").Pool(1) as pool:  # cause
        print(pool.map(score, [1, 2]))
