"""A cluster whose ranks are forked, so that a scenario costs no import of torch."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from drygpu.diagnose import diagnose
from drygpu.launch.arbiter.server import Arbiter
from drygpu.protocol import records
from drygpu.settings import Settings

SERVER = Path(__file__).with_name("programs") / "forkserver.py"
HEADER = """\
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
"""
START = """\
torch.cuda.set_device(device)
dist.init_process_group("nccl", init_method=os.environ["STORE"], rank=rank, world_size=world)
"""
HELPERS = """\
def ones(size=2):
    return torch.ones(size, device=device)
def batch():
    return torch.randn(4, 3).to(device)
def update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def trainer(module=None):
    wrapped = DDP((module or nn.Linear(3, 1)).to(device), device_ids=[device.index])
    return wrapped, torch.optim.SGD(wrapped.parameters(), lr=0.1)
"""


@dataclass
class Outcome:
    state: str  # passed, failed or hung
    findings: list
    output: str
    marked: list  # the lines that end in `# cause`
    seconds: float


class Cluster:
    def __init__(self, folder, arbiter, server):
        self.folder, self.arbiter, self.server = folder, arbiter, server

    def run(self, source, ranks, workplace):
        source = textwrap.dedent(source).lstrip("\n")
        source = HEADER + ("" if "init_process_group" in source else START) + source.replace("HELPERS\n", HELPERS)
        program = workplace / "train.py"
        program.write_text(source)
        request = {"program": str(program), "ranks": ranks, "folder": str(workplace)}
        self.server.stdin.write(json.dumps(request).encode() + b"\n")
        pids, statuses = json.loads(self.server.stdout.readline()), []
        started = time.monotonic()
        while len(statuses) < ranks and not any(statuses) and not self.arbiter.hung.is_set():
            if select.select([self.server.stdout], [], [], 0.02)[0]:
                statuses.append(json.loads(self.server.stdout.readline()))
            elif time.monotonic() > started + 60:
                statuses.append("neither ended nor was proved to hang")
        state = "hung" if self.arbiter.hung.is_set() else "failed" if any(statuses) else "passed"
        seconds = time.monotonic() - started
        for pid in pids if state != "passed" else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for _ in range(ranks - sum(isinstance(status, int) for status in statuses)):
            self.server.stdout.readline()
        findings = diagnose(records.read(self.folder)) + self.arbiter.findings()
        self.arbiter.reset()
        for path in Path(self.folder).glob(f"*{records.SUFFIX}"):
            path.unlink()
        output = "".join(path.read_text() for path in sorted(workplace.glob("output*")))
        marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# cause")]
        return Outcome(state, findings, f"{statuses}\n{output}", marked, seconds)


@pytest.fixture(scope="session")
def _cluster():
    with tempfile.TemporaryDirectory() as folder, Arbiter(folder) as arbiter:
        environment = os.environ | Settings(gpus=4, folder=folder).to_environment() | {"OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-c", SERVER.read_text()]  # from a file, its frames would count as the user's
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment
        ) as server:
            yield Cluster(folder, arbiter, server)


@pytest.fixture
def cluster(_cluster, tmp_path):
    """cluster(source, ranks=2). The source gets the imports, `rank`, `world`, `device` and a process group."""
    return lambda source, ranks=2: _cluster.run(source, ranks, tmp_path)


@pytest.fixture
def expect(cluster):
    """Run a program, and check its end, the kind of its one finding and that the cause is the marked line."""

    def check(state, kind, source, ranks=2):
        outcome = cluster(source, ranks)
        story = "\n".join([outcome.output, *map(repr, outcome.findings)])
        assert outcome.state == state, story
        assert [finding.kind for finding in outcome.findings] == ([kind] if kind else []), story
        if kind:
            finding = outcome.findings[0]
            assert finding.cause and finding.cause.line in outcome.marked, f"want {outcome.marked}: {story}"
            assert finding.fix
        return outcome

    return check
