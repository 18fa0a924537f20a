"""What virtual GPUs cost a distributed program, against plain gloo on the CPU, in one run.

python benchmarks/ddp.py step      the time of a DDP step on 2 ranks
python benchmarks/ddp.py ranks     the memory of each of 16 ranks
python benchmarks/ddp.py hang      the time from the last rank blocking to drygpu's exit
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = int(os.environ.get("ROUNDS", "3"))


def models():
    from torch import nn

    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    blocks = (part for _ in range(4) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()))
    return {
        "tiny MLP": (nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)), (8, 16), 300),
        "wide MLP": (nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))), (32, 1024), 20),
        "convolutions": (nn.Sequential(*blocks), (8, 32, 32, 32), 20),
        "transformer": (nn.TransformerEncoder(layer, 4), (4, 64, 256), 15),
    }


def be_rank(mode: str, folder: str, rank: int, world: int) -> None:
    import psutil
    import torch
    import torch.distributed as dist

    virtual = torch.cuda.is_available()
    device = torch.device("cuda", rank) if virtual else torch.device("cpu")
    if virtual:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if virtual else "gloo", f"file://{folder}/store", rank=rank, world_size=world)
    torch.manual_seed(rank)
    launcher = psutil.Process().parent().parent()

    def processor_time() -> float:
        """This rank's, with its share of the arbiter's. Unlike the clock, it holds on a busy machine."""
        return time.process_time() + (sum(launcher.cpu_times()[:2]) / world if virtual else 0)

    figures = {}
    for name, (module, shape, steps) in models().items():
        if mode != "step" and name != "convolutions":
            continue
        model = torch.nn.parallel.DistributedDataParallel(module.to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        times, used = [], 0.0
        for step in range(steps := steps if mode == "step" else 3):
            used = processor_time() if step == steps // 4 else used
            batch = torch.randn(shape).to(device)
            started = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - started)
        figures[name] = [statistics.median(times[steps // 4 :]), (processor_time() - used) / (steps - steps // 4)]
    figures |= {"memory": psutil.Process().memory_info().rss, "end": time.time()}
    Path(folder, f"{rank}.json").write_text(json.dumps(figures))
    if mode != "hang" or rank == 0:
        dist.barrier()
    dist.destroy_process_group()


def job(mode: str, world: int, *, virtual: bool) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        prefix = [sys.executable, "-m", "drygpu", "run", f"--gpus={world}", "--"] if virtual else []
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {} if virtual else {"CUDA_VISIBLE_DEVICES": ""}
        command = [*prefix, sys.executable, __file__, "launch", mode, folder, str(world)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode != (124 if mode == "hang" else 0):
            sys.exit(done.stderr)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(world)]


def step() -> None:
    rounds = [[job("step", 2, virtual=virtual)[0] for virtual in (False, True)] for _ in range(ROUNDS)]
    for name in (name for name in rounds[0][0] if name not in ("memory", "end")):
        for index, clock in enumerate(("wall", "CPU")):
            plain, virtual = (1e3 * min(pair[side][name][index] for pair in rounds) for side in (0, 1))
            print(f"{name:13} {clock:5} gloo {plain:7.2f} ms   drygpu {virtual:7.2f} ms   ratio {virtual / plain:.2f}")


def ranks() -> None:
    jobs = (job("ranks", 16, virtual=virtual) for virtual in (False, True))
    plain, virtual = (statistics.mean(rank["memory"] for rank in each) / 1e6 for each in jobs)
    print(f"resident memory of a rank: gloo {plain:.0f} MB, drygpu {virtual:.0f} MB, {virtual - plain:+.0f} MB")


def hang() -> None:
    last = max(rank["end"] for rank in job("hang", 2, virtual=True))
    print(f"drygpu exited {time.time() - last:.2f} s after the ranks diverged")


def launch(mode: str, folder: str, world: str) -> None:
    commands = ([sys.executable, __file__, "rank", mode, folder, str(rank), world] for rank in range(int(world)))
    sys.exit(any([process.wait() for process in list(map(subprocess.Popen, commands))]))  # noqa: C419


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or ["help"]
    if command == "rank":
        be_rank(*arguments[:2], *map(int, arguments[2:]))
    else:
        {"step": step, "ranks": ranks, "hang": hang, "launch": launch}.get(command, lambda: sys.exit(__doc__))(
            *arguments
        )
