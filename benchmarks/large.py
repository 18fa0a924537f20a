"""The wall time and the peak memory of a job for 64 GPUs under --shapes-only, against the oracle's, in one run.

python benchmarks/large.py [SCRIPT]      needs a CUDA wheel of torch, gcc and transformers

The script must print "peak ALLOCATED RESERVED" on rank 0. The default is examples/llama_70b.py.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
ROUNDS = int(os.environ.get("ROUNDS", "3"))
GPUS, NODES = 8, 8


class Result(NamedTuple):
    seconds: float
    allocated: int
    reserved: int


def measure(arguments: list[str], **variables: str) -> Result:
    started, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run([sys.executable, *arguments], cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    peak = re.search(r"^peak (\d+) (\d+)", done.stdout, re.MULTILINE)
    if done.returncode or not peak:
        sys.exit(f"{' '.join(arguments)} failed, or printed no peak:\n{done.stderr[-3000:]}")
    return Result(time.perf_counter() - started, int(peak[1]), int(peak[2]))


def on_oracle(script: str) -> Result:
    arguments = ["-m", "conformance.oracle", "-m", "conformance.oracle.one_rank", str(GPUS * NODES), script]
    return measure(arguments, ORACLE_LARGE="1", ORACLE_GPUS=str(GPUS), ORACLE_MEMORY_MIB="81920")


def on_drygpu(script: str, nodes: int) -> Result:
    machine = ["--shapes-only", "--nodes", str(nodes), "--gpus", str(GPUS), "--memory", "80GiB"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(GPUS)]
    return measure(["-m", "drygpu", "run", *machine, "--", *launcher, script])


def main() -> None:
    script = str(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else CHECKOUT / "examples/llama_70b.py")
    rounds = [(on_oracle(script), on_drygpu(script, NODES), on_drygpu(script, 10 * NODES)) for _ in range(ROUNDS)]
    oracle, ours, wider = (statistics.median(each.seconds for each in side) for side in zip(*rounds, strict=True))
    print(f"the oracle, one rank     {oracle:5.1f} s")
    print(f"drygpu, {NODES} nodes          {ours:5.1f} s  {ours / oracle:.2f} times the oracle's")
    print(f"drygpu, {10 * NODES} nodes         {wider:5.1f} s  {wider / ours:.2f} times that of {NODES} nodes")
    truth, got, _ = rounds[0]
    print(
        f"peak allocated {got.allocated / truth.allocated - 1:+.2%}, reserved {got.reserved / truth.reserved - 1:+.2%}"
    )


if __name__ == "__main__":
    main()
