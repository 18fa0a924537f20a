"""The environment variables that carry a run to every process below it."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

from drygpu.machine.start import cache
from drygpu.settings import LONE_RANK, LOOPBACK, Settings

_MACHINE = Path(__file__).parents[1] / "machine"
_SITE = str(_MACHINE / "site")
_GPU_COMMANDS = _MACHINE / "bin" / "gpu"
_NODE_COMMANDS = _MACHINE / "bin" / "slurm-node"
SLURM_COMMANDS = _MACHINE / "bin" / "slurm"


def for_children(settings: Settings) -> dict[str, str]:
    """What a process needs, on top of this environment, to get the devices."""
    variables = {**settings.to_environment(), "PYTHONPATH": _first_on("PYTHONPATH", [_SITE])}
    variables[cache.VARIABLE] = str(cache.folder())  # a job may change HOME, XDG_CACHE_HOME or its working folder
    # A command that a real machine would lack stays absent, because programs decide by that where they are.
    folders = [_GPU_COMMANDS] if settings.gpus or shutil.which("nvidia-smi") else []
    if settings.is_slurm_job or shutil.which("sbatch") or shutil.which("srun"):
        folders.append(SLURM_COMMANDS)
        variables |= _away_from_slurm(settings)
    if settings.is_slurm_job:
        folders.append(_NODE_COMMANDS)
    return variables | {"PATH": _first_on("PATH", list(map(str, folders)), os.defpath), "DRYGPU_PYTHON": sys.executable}


def _first_on(variable: str, folders: list[str], default: str = "") -> str:
    inherited = os.environ.get(variable, default)
    others = [entry for entry in inherited.split(os.pathsep) if entry not in folders] if inherited else []
    return os.pathsep.join([*folders, *others])


def _away_from_slurm(settings: Settings) -> dict[str, str]:
    """Keeps a script that resets PATH from reaching a real cluster.

    bash prefers an exported function to a command on PATH. With an empty SLURM_CONF the real ones find no cluster.
    """
    functions = {
        f"BASH_FUNC_{command.name}%%": f'() {{ {shlex.quote(str(command))} "$@"; }}'
        for command in SLURM_COMMANDS.iterdir()
        if settings.is_slurm_job or command.name not in ("module", "ml")
    }
    return functions | {"SLURM_CONF": os.devnull}


def for_nodes(settings: Settings) -> list[dict[str, str]]:
    """The whole environment of each node. Several nodes also get what a cluster's scheduler would give them."""
    if settings.is_slurm_job:  # sbatch runs once, and must not see the variables of a real job around drygpu
        return [
            {name: value for name, value in os.environ.items() if not name.startswith("SLURM")} | for_children(settings)
        ]
    if settings.nodes == 1:
        return [{**os.environ, **for_children(settings)}]
    port = free_port()
    return [
        {**os.environ, **for_children(dataclasses.replace(settings, node=node)), **_rendezvous(node, settings, port)}
        for node in settings.live_nodes or range(settings.nodes)
    ]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _rendezvous(node: int, settings: Settings, port: int) -> dict[str, str]:
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "NNODES": settings.nodes, "NODE_RANK": node}
    torchrun_defaults = {f"PET_{name}": value for name, value in shared.items()}
    # Right for a command that is itself the node's only rank. A launcher overrides these for its workers.
    one_rank_a_node = {"RANK": node, "WORLD_SIZE": settings.nodes, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    one_rank_a_node[LONE_RANK] = settings.nodes
    return {name: str(value) for name, value in (shared | torchrun_defaults | one_rank_a_node).items()}
