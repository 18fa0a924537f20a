"""What a virtual GPU costs over plain CPU PyTorch, as ratios within one run: python benchmarks/overhead.py

The two sides run in separate processes, in turn, on one thread, so all that drygpu installs counts against it.
Times are CPU seconds, the best of several rounds.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

DRYGPU = [sys.executable, "-m", "drygpu", "run", "--"]
# glibc's adaptive thresholds otherwise make large allocations fault at random.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
ROUNDS = 5


def trainer(name: str, device: str, autocast: Any = None) -> Callable[[], None]:
    import torch
    from torch import nn

    make, shape = {
        "small MLP": (lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), (16, 32)),
        "convolution": (lambda: nn.Conv2d(32, 32, 3), (16, 32, 32, 32)),
        "transformer": (lambda: nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), (8, 64, 256)),
        "LSTM": (lambda: nn.LSTM(64, 128), (32, 16, 64)),
    }[name]
    model, x = make().to(device), torch.randn(shape, device=device)
    optimizer = torch.optim.AdamW(model.parameters())

    def forward() -> Any:
        output = model(x)
        return (output[0] if isinstance(output, tuple) else output).square().mean()

    loss = torch.autocast(device, autocast)(forward) if autocast else forward

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def seconds(action: Callable[[], Any], repeats: int, tries: int = 7) -> float:
    def once() -> float:
        start = time.process_time()
        for _ in range(repeats):
            action()
        return time.process_time() - start

    return min(once() for _ in range(tries)) / repeats


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def steps(device: str) -> dict[str, float]:
    import torch

    ones = torch.ones(16, device=device)
    repeats = {"small MLP": 200, "convolution": 4, "transformer": 2, "LSTM": 5}
    times = {f"{name} step": seconds(trainer(name, device), count) for name, count in repeats.items()}
    return {"16-element add": seconds(lambda: ones + ones, 20000), **times, "peak memory": peak_memory()}


def autocast(device: str) -> dict[str, float]:
    import torch

    ratios = {}
    for name, count in {"small MLP": 100, "convolution": 3, "transformer": 2, "LSTM": 4}.items():
        plain = seconds(trainer(name, device), count)
        for dtype in (torch.float16, torch.bfloat16):
            ratios[f"{name}, {dtype} over float32"] = seconds(trainer(name, device, dtype), count) / plain
    return ratios


def long_run(device: str) -> dict[str, float]:
    step = trainer("small MLP", device)
    early, early_memory = seconds(step, 100, 10), peak_memory()
    seconds(step, 8000, 1)
    late = seconds(step, 100, 10)
    return {"time of step 10,000 over 1,000": late / early, "memory at 10,000 over 1,000": peak_memory() / early_memory}


def child(prefix: list[str], part: str, device: str) -> dict[str, float]:
    command = [*prefix, sys.executable, __file__, part, device]
    return json.loads(subprocess.run(command, env=os.environ | STEADY, capture_output=True, check=True).stdout)


def start_up(prefix: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([*prefix, sys.executable, "-c", "import torch"], capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    plain, virtual = zip(
        *((child([], "steps", "cpu"), child(DRYGPU, "steps", "cuda")) for _ in range(ROUNDS)), strict=True
    )
    ratios = {name: min(row[name] for row in virtual) / min(row[name] for row in plain) for name in plain[0]}
    for name, ratio in (ratios | child(DRYGPU, "autocast", "cuda") | child(DRYGPU, "long_run", "cuda")).items():
        print(f"{name:46}{ratio:.2f}")
    bare, with_drygpu = map(min, zip(*((start_up([]), start_up(DRYGPU)) for _ in range(ROUNDS)), strict=True))
    print(f"{'start-up over import torch':46}{with_drygpu / bare:.2f} ({with_drygpu - bare:+.2f} s of wall time)")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps({part.__name__: part for part in (steps, autocast, long_run)}[sys.argv[1]](sys.argv[2])))
    else:
        main()
