"""The environment variables that SLURM gives a batch script and each task."""

from __future__ import annotations

import itertools
import math
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from drygpu.launch.slurm import hosts
from drygpu.launch.slurm.request import Request
from drygpu.protocol.status import Refusal
from drygpu.settings import Settings

_FIRST_JOB = 70_000_000  # above SLURM's largest id, so that a folder named after the job is never a real job's
_NO_LIMIT = 365 * 86400  # seconds: SLURM ends a job without a time limit after a year


def for_job(job: Request, settings: Settings) -> dict[str, str]:
    number, tasks = _FIRST_JOB + os.getpid(), job.tasks_by_node()
    cpus = [count * (job.cpus_per_task or 1) for count in tasks]
    values = {
        "JOB_ID JOBID": number,
        "JOB_NAME": job.job_name or ("wrap" if job.wrap else os.path.basename(job.command[0])),
        "JOB_NODELIST NODELIST": hosts.listed(range(len(tasks))),
        "JOB_NUM_NODES NNODES": len(tasks),
        "JOB_PARTITION": job.partition or "drygpu",
        "JOB_ACCOUNT": job.account,
        "JOB_QOS": job.qos,
        "JOB_USER": os.environ.get("USER"),
        "JOB_UID": os.getuid(),
        "JOB_CPUS_PER_NODE": _counted(cpus),
        "JOB_GPUS": _indices(range(settings.gpus)) or None,
        "CLUSTER_NAME": "drygpu",
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST": socket.gethostname(),
        "NTASKS NPROCS": sum(tasks) if job.ntasks or job.ntasks_per_node or sum(tasks) > len(tasks) else None,
        "TASKS_PER_NODE": _counted(tasks),
        "CPUS_ON_NODE": cpus[0],
        "GPUS": job.gpus,
        "GPUS_PER_NODE": job.gpus_per_node,
        "GPU_BIND": job.gpu_bind,
        "MEM_PER_NODE": _megabytes(job.mem),
        "MEM_PER_CPU": _megabytes(job.mem_per_cpu),
        "MEM_PER_GPU": _megabytes(job.mem_per_gpu),
        "JOB_START_TIME": (now := int(time.time())),
        "JOB_END_TIME": now + _seconds(job.time),
        "TASK_PID": os.getpid(),
    }
    if job.array:
        indices = _array_indices(job.array)
        values |= {"ARRAY_JOB_ID": number, "ARRAY_TASK_ID ARRAY_TASK_MIN": indices[0]}
        values |= {"ARRAY_TASK_MAX": indices[-1], "ARRAY_TASK_COUNT": len(indices)}
    return _named(values) | _of_options(job) | for_task([0], 0, 0, 0, range(settings.gpus))


def for_step(step: Request, nodes: Sequence[int]) -> dict[str, str]:
    tasks = step.tasks_by_node()
    values = {
        "NTASKS NPROCS STEP_NUM_TASKS": sum(tasks),
        "NNODES STEP_NUM_NODES": len(nodes),
        "STEP_NODELIST": hosts.listed(nodes),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": _counted(tasks),
        "STEP_GPUS": os.environ.get("SLURM_JOB_GPUS"),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": hosts.name(0),
    }
    return _named(values) | _of_options(step)


def for_task(ranks: Sequence[int], local_rank: int, position: int, node: int, gpus: Sequence[int]) -> dict[str, str]:
    """`ranks` are those on the task's node, and `position` is the node's among those of the step."""
    values = {
        "PROCID": ranks[local_rank],
        "LOCALID": local_rank,
        "GTIDS": _indices(ranks),
        "NODEID": position,
        "GPUS_ON_NODE": len(gpus) or None,
    }
    return _named(values) | {"SLURMD_NODENAME": hosts.name(node), "CUDA_VISIBLE_DEVICES": _indices(gpus)}


def _of_options(request: Request) -> dict[str, str]:
    """These are set only if the option was given."""
    names = ("ntasks_per_node", "cpus_per_task", "cpus_per_gpu", "gpus_per_task")
    exported = dict(entry.split("=", 1) for entry in (request.export or "").split(",") if "=" in entry)
    return exported | _named({name.upper(): getattr(request, name) for name in names})


def _named(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"SLURM_{name}": str(value) for names, value in values.items() for name in names.split() if value is not None
    }


def _indices(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def _megabytes(size: str | None) -> int | None:
    if size is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,18})(?:([KMGT])B?)?", size.upper())):
        raise Refusal(f"sbatch: {size!r} is not a size of memory. Write it as 64G or 500M.")
    return math.ceil(int(found[1]) * 1024 ** ("KMGT".index(found[2] or "M") - 1))


def _seconds(limit: str | None) -> int:
    """From minutes, minutes:seconds, hours:minutes:seconds, or days-hours with any of the rest."""
    if limit is None or limit.upper() in ("0", "-1", "INFINITE", "UNLIMITED"):
        return _NO_LIMIT
    if not (found := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", limit)):
        raise Refusal(f"sbatch: {limit!r} is not a time limit. Write it as 30, 4:00:00 or 2-12.")
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _counted(counts: Sequence[int]) -> str:
    """As in 2(x3),1."""
    runs = [(count, len(list(run))) for count, run in itertools.groupby(counts)]
    return ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)


def _array_indices(text: str) -> list[int]:
    """From 0-15:4,20%2."""
    ranges = re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", text.partition("%")[0])
    indices = sorted(
        index for low, high, step in ranges for index in range(int(low), int(high or low) + 1, int(step or 1))
    )
    if not indices:
        raise Refusal(f"sbatch: invalid job array specification {text!r}.")
    return indices
