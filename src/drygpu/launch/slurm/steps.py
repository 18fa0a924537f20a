"""`srun` inside a job: starts each task on its virtual node, and waits for them."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from drygpu.launch import environment
from drygpu.launch.slurm import hosts, variables
from drygpu.launch.slurm.request import NotEmulated, Request, gpu_count
from drygpu.protocol import shapes
from drygpu.protocol.status import Refusal, as_in_shell
from drygpu.settings import Settings

_GRACE = 10.0  # seconds for the other tasks to fail by themselves, and say why, after one has failed
_TICK = 0.05
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run(step: Request, settings: Settings) -> int:
    """The highest exit status among the tasks."""
    if not step.command:
        raise Refusal("srun: fatal: No command given to execute.", 1)
    if not (step.distribution or "block").startswith(("block", "*")):
        raise NotEmulated(f"srun --distribution={step.distribution}")
    allowed = _allowed_nodes(step, settings)
    _inherit(step, len(allowed), settings)
    nodes = _claim(allowed, step.node_count(), settings)
    number = str(_next_step(settings))
    shared = os.environ | variables.for_step(step, nodes) | {"SLURM_STEP_ID": number, "SLURM_STEPID": number}
    environments = [shared | own for own in _task_variables(step, nodes, settings)]
    tasks: list[subprocess.Popen[bytes]] = []

    def pass_on(signal_number: int, _: object) -> None:
        for task in tasks:
            task.send_signal(signal_number)

    for signal_number in _PASSED_ON:
        signal.signal(signal_number, pass_on)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the tasks too
    try:
        for own in environments:
            stdin = subprocess.DEVNULL if tasks else None
            tasks.append(subprocess.Popen(step.command, env=own, cwd=step.chdir, stdin=stdin))
    except OSError as error:
        raise Refusal(f"srun: error: execve(): {error.filename}: {error.strerror}", 2) from error
    return _wait(tasks)


def _allowed_nodes(step: Request, settings: Settings) -> list[int]:
    """The nodes that the step may use, with those that it must use first."""
    known = {hosts.name(node): node for node in range(int(step.relative or 0), settings.nodes)}
    for name in hosts.expanded(step.exclude or ""):
        known.pop(name, None)
    if not step.nodelist:
        return list(known.values())
    names = hosts.expanded(step.nodelist)
    if not known.keys() >= set(names):
        raise Refusal(f"srun: error: the job's nodes are {hosts.listed(range(settings.nodes))}, not {step.nodelist}", 1)
    return [known[name] for name in names]


def _inherit(step: Request, nodes: int, settings: Settings) -> None:
    """What the options leave open comes from the variables that the job has set, and the script may have changed."""

    def inherited(name: str) -> int | None:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else None

    step.nodes = step.nodes or nodes
    if not (step.ntasks or step.ntasks_per_node):
        step.ntasks_per_node = inherited("NTASKS_PER_NODE")
        if not step.ntasks_per_node or step.nodes == settings.nodes:
            step.ntasks = inherited("NTASKS")
    if step.gpus_on_node() is None:
        step.gpus_per_task = os.environ.get("SLURM_GPUS_PER_TASK")
    step.gpu_bind = step.gpu_bind or os.environ.get("SLURM_GPU_BIND")
    if step.node_count() > nodes:
        raise Refusal(f"srun: error: Only allocated {nodes} nodes asked for {step.node_count()}", 1)


def _claim(allowed: list[int], count: int, settings: Settings) -> list[int]:
    """Steps that run side by side get different nodes while there are any. A claim lasts as long as this process."""
    free: list[int] = []
    for node in allowed:
        if len(free) < count:
            with contextlib.suppress(BlockingIOError):
                claim = os.open(_folder(settings) / f"node-{node}", os.O_CREAT | os.O_WRONLY, 0o600)
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free.append(node)
    return sorted([*free, *(node for node in allowed if node not in free)][:count])


def _next_step(settings: Settings) -> int:
    """Making a file is atomic, so steps that start together get different numbers."""
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (_folder(settings) / f"step-{number}").touch(exist_ok=False)
            break
    return number


def _folder(settings: Settings) -> Path:
    folder = Path(str(settings.folder), "slurm")
    folder.mkdir(exist_ok=True)
    return folder


def _task_variables(step: Request, nodes: Sequence[int], settings: Settings) -> Iterator[dict[str, str]]:
    ranks, count = itertools.count(), sum(step.tasks_by_node())
    live: Sequence[int] = range(count)
    if settings.shapes_only and count > len(nodes):  # each task is a rank
        live = shapes.live_ranks(settings, count, len(nodes))
        settings = dataclasses.replace(settings, live_ranks=live)
    elif settings.shapes_only and count == settings.nodes:
        live = settings.live_nodes
    for position, (node, tasks) in enumerate(zip(nodes, step.tasks_by_node(), strict=True)):
        devices = environment.for_children(dataclasses.replace(settings, node=node))
        ranks_here = list(itertools.islice(ranks, tasks))
        for local_rank in (place for place, rank in enumerate(ranks_here) if rank in live):
            gpus = _visible_gpus(step, local_rank, settings)
            yield devices | variables.for_task(ranks_here, local_rank, position, node, gpus)


def _visible_gpus(step: Request, local_rank: int, settings: Settings) -> range:
    """A task sees all of the step's GPUs on its node, unless it is bound to some, as --gpus-per-task implies."""
    count = settings.gpus if (asked := step.gpus_on_node()) is None else asked
    if count > settings.gpus:
        raise Refusal(f"srun: error: the step needs {count} GPUs on a node, and the job has {settings.gpus}", 1)
    kind, _, value = (step.gpu_bind or "").removeprefix("verbose").lstrip(",").partition(":")
    if kind == "none" or not count:
        return range(count)
    if kind == "single" and value.isdecimal() and int(value):
        first = local_rank // int(value) % count
        return range(first, first + 1)
    if kind not in ("", "per_task") and not (kind == "closest" and step.gpus_per_task):
        raise NotEmulated(f"--gpu-bind={step.gpu_bind}, which depends on the cluster's hardware")
    each = gpu_count(value or step.gpus_per_task)
    return range(count)[local_rank * each :][:each] if each else range(count)


def _wait(tasks: list[subprocess.Popen[bytes]]) -> int:
    """SLURM would let the others wait for a failed task until the job's time is up."""
    failures: dict[int, int] = {}
    deadline = math.inf
    while True:
        statuses = [task.poll() for task in tasks]
        for rank, status in enumerate(statuses):
            if status and rank not in failures:
                failures[rank] = as_in_shell(status)
                deadline = min(deadline, time.monotonic() + _GRACE)
                print(f"srun: error: task {rank}: Exited with exit code {failures[rank]}", file=sys.stderr)
        if None not in statuses:
            break
        if time.monotonic() > deadline:
            print("srun: drygpu ends the other tasks of this step", file=sys.stderr)
            for task in tasks:
                task.terminate()
            break
        time.sleep(_TICK)
    return max(failures.values(), default=0)
