"""What `drygpu compare` costs, against the two plain runs that it contains, in one run.

python benchmarks/compare.py
ACTIVATION=relu python benchmarks/compare.py      rounding flips ReLU's gradient, so the comparison needs a third run
"""

import contextlib
import os
import statistics
import sys
import time
from typing import NamedTuple

import psutil

ROUNDS = int(os.environ.get("ROUNDS", "3"))
ACTIVATION = os.environ.get("ACTIVATION", "gelu")
STEPS, BATCH, WIDTH = 30, 16, 128
_SAMPLE_SECONDS = 0.25


class Cost(NamedTuple):
    seconds: float
    memory: int  # the peak of all the run's processes together


def train(steps: int) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation=ACTIVATION, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    inputs, targets = torch.randn(2, BATCH, 32, WIDTH).chunk(dist.get_world_size(), 1)[dist.get_rank()].to(device)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.destroy_process_group()


def measure(verb: str, gpus: int, steps: int) -> Cost:
    ranks = "{gpus}" if verb == "compare" else str(gpus)
    program = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", ranks, __file__, str(steps)]
    command = [sys.executable, "-m", "drygpu", verb, f"--gpus={gpus}", "--", *program]
    started, memory = time.perf_counter(), 0
    top = psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while top.poll() is None:
        with contextlib.suppress(psutil.Error):
            memory = max(memory, sum(each.memory_info().rss for each in (top, *top.children(recursive=True))))
        time.sleep(_SAMPLE_SECONDS)
    if top.returncode:
        sys.exit(f"drygpu {verb} ended with status {top.returncode}")
    return Cost(time.perf_counter() - started, memory)


def main() -> None:
    rounds = [(measure("run", 1, STEPS), measure("run", 2, STEPS), measure("compare", 2, STEPS)) for _ in range(ROUNDS)]
    ratio = statistics.median(both.seconds / (one.seconds + two.seconds) for one, two, both in rounds)
    growth = measure("compare", 2, 10 * STEPS).memory / rounds[0][2].memory
    print(f"{STEPS} steps take {ratio:.2f} times as long as the two plain runs")
    print(f"{10 * STEPS} steps take {growth:.2f} times the memory of {STEPS}")


if __name__ == "__main__":
    train(int(sys.argv[1])) if sys.argv[1:] else main()
