"""The environment variables that carry a run to every process below it."""

from __future__ import annotations

import dataclasses
import os
import socket
from pathlib import Path

from drygpu.settings import Settings

LOOPBACK = "127.0.0.1"
_SITE = str(Path(__file__).parents[1] / "machine" / "site")


def for_children(settings: Settings) -> dict[str, str]:
    """What a process needs, on top of this environment, to get the devices."""
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != _SITE] if inherited else []
    return {**settings.to_environment(), "PYTHONPATH": os.pathsep.join([_SITE, *others])}


def for_nodes(settings: Settings) -> list[dict[str, str]]:
    """The whole environment of each node. Several nodes also get what a cluster's scheduler would give them."""
    if settings.nodes == 1:
        return [{**os.environ, **for_children(settings)}]
    port = free_port()
    return [
        {**os.environ, **for_children(dataclasses.replace(settings, node=node)), **_rendezvous(node, settings, port)}
        for node in range(settings.nodes)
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
    return {name: str(value) for name, value in (shared | torchrun_defaults | one_rank_a_node).items()}
