"""What a virtual GPU costs over plain CPU PyTorch, as ratios within one run: python benchmarks/overhead.py

The two sides run in separate processes, on one thread, so all that drygpu installs counts against it. They take many
short turns, and a figure is the median over the pairs of turns, so that a busy spell of the machine hits both alike.
"""

import contextlib
import functools
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

DRYGPU = [sys.executable, "-m", "drygpu", "run", "--"]
# glibc's adaptive thresholds otherwise make large allocations fault at random.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
TURNS, STARTS = 60, 15
REPEATS = {"small MLP": 100, "convolution": 4, "transformer": 2, "LSTM": 5}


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


def seconds(action: Callable[[], Any], repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        action()
    return time.process_time() - start


def serve(device: str) -> None:
    """Answer each line of input, which names a measurement, with its value."""
    import torch

    ones, other = torch.ones(16, device=device), torch.ones(16, device=device)
    step = functools.cache(lambda name, dtype=None: trainer(name, device, dtype and getattr(torch, dtype)))
    for line in sys.stdin:
        name, *dtype = line.strip().split(", ")
        if name == "peak memory":
            value: float = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        elif name == "16-element add":
            value = seconds(lambda: ones + other, 20000)
        else:
            value = seconds(step(name, *dtype), REPEATS[name])
        print(value, flush=True)


@contextlib.contextmanager
def side(device: str) -> Iterator[Callable[[str], float]]:
    command = [*(DRYGPU if device == "cuda" else []), sys.executable, __file__, device]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | STEADY, stdin=pipe, stdout=pipe, text=True) as process:

        def measure(name: str) -> float:
            assert process.stdin and process.stdout
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure


def ratio(over: Callable[[], float], under: Callable[[], float], turns: int = TURNS) -> float:
    return statistics.median(over() / under() for _ in range(turns))


def start_up(prefix: list[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run([*prefix, sys.executable, "-c", "import torch"], capture_output=True, text=True)
    if done.returncode and "nothing checked" not in done.stderr:  # drygpu's verdict on a run that uses no GPU
        sys.exit(done.stderr)
    return time.perf_counter() - start


def figures() -> Iterator[tuple[str, float]]:
    bound = functools.partial
    with side("cuda") as virtual, side("cpu") as plain:
        for name in ("16-element add", *REPEATS, "peak memory"):
            yield name, ratio(bound(virtual, name), bound(plain, name))
        for name in REPEATS:
            for narrow in (f"{name}, float16", f"{name}, bfloat16"):
                yield f"{narrow} over float32", ratio(bound(virtual, narrow), bound(virtual, name), TURNS // 3)
    with side("cuda") as old, side("cuda") as young:
        for _ in range(10_000 // REPEATS["small MLP"]):
            old("small MLP")
        for _ in range(1_000 // REPEATS["small MLP"]):
            young("small MLP")
        yield "memory at step 10,000 over 1,000", old("peak memory") / young("peak memory")
        yield "time from step 10,000 over 1,000", ratio(bound(old, "small MLP"), bound(young, "small MLP"), 10)
    starts = [(start_up(DRYGPU), start_up([])) for _ in range(STARTS)]
    yield "start-up over import torch", statistics.median(ours / bare for ours, bare in starts)
    yield "start-up, seconds more", statistics.median(ours - bare for ours, bare in starts)
    ours, bare = map(min, zip(*starts, strict=True))
    yield "fastest start-up, seconds more", ours - bare


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        for label, figure in figures():
            print(f"{label:40}{figure:.2f}", flush=True)
