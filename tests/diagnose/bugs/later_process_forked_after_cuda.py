# kind: cuda-after-fork

import concurrent.futures
import multiprocessing

import torch


def score(seed):
    return torch.full((2,), seed).cuda().sum().item()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork", force=True)
    with concurrent.futures.ProcessPoolExecutor(1) as readers:
        seeds = list(readers.map(int, "12"))
    torch.zeros(1).cuda()
    scorers = concurrent.futures.ProcessPoolExecutor(1)  # cause
    with scorers:
        print(list(scorers.map(score, seeds)))
