"""Makes torchrun start only the live ranks. On the first node it also starts those of nodes that do not run."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from drygpu.machine import patch
from drygpu.protocol import shapes
from drygpu.settings import LOOPBACK, Settings


def install(settings: Settings) -> None:
    patch.when_imported(
        "torch.distributed.launcher.api",
        lambda module: patch.wrap(module, "launch_agent", functools.partial(_launching_live_ranks, settings)),
    )


def _launching_live_ranks(settings: Settings, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *rest: Any, **named: Any) -> Any:
        job = _Job(settings, config.max_nodes, config.nproc_per_node, args)
        if config.max_nodes == 1 and len(job.live) == job.size:
            return original(config, entrypoint, args, *rest, **named)
        if settings.node not in job.agents:
            return {}
        config.min_nodes = config.max_nodes = len(job.agents)
        config.rdzv_backend, config.rdzv_endpoint = "static", f"{LOOPBACK}:{job.port()}"
        config.rdzv_configs = config.rdzv_configs | {"rank": job.agents.index(settings.node)}
        module = sys.modules["torch.distributed.elastic.agent.server.local_elastic_agent"]
        assign, start = module.LocalElasticAgent._assign_worker_ranks, module.start_processes
        patch.replace(module.LocalElasticAgent, _assign_worker_ranks=lambda *given: job.workers())
        patch.replace(module, start_processes=functools.partial(job.start, start))
        try:
            return original(config, entrypoint, args, *rest, **named)
        finally:
            patch.replace(module.LocalElasticAgent, _assign_worker_ranks=assign)
            patch.replace(module, start_processes=start)

    return launch_agent


class _Job:
    def __init__(self, settings: Settings, nodes: int, on_each_node: int, arguments: list[Any]) -> None:
        self._settings, self._nodes, self._on_each_node, self._arguments = settings, nodes, on_each_node, arguments
        self.size = nodes * on_each_node
        self.live = shapes.live_ranks(settings, self.size, nodes)
        homes = {rank: rank // on_each_node for rank in self.live}
        running = settings.live_nodes if nodes == settings.nodes > 1 else ()
        starters = {rank: home if home in running else 0 if running else settings.node for rank, home in homes.items()}
        self.agents = sorted(set(starters.values()))
        self._ranks = [rank for rank, starter in starters.items() if starter == settings.node]

    def port(self) -> int:
        if len(self.agents) > 1:
            return int(os.environ.get("PET_MASTER_PORT") or os.environ["MASTER_PORT"])
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            return int(probe.getsockname()[1])

    def workers(self) -> list[Any]:
        """torchrun numbers its workers from 0 without gaps, so each gets its true local rank only as it starts."""
        from torch.distributed.elastic.agent.server import Worker

        return [Worker(number, rank, rank, self.size, self.size) for number, rank in enumerate(self._ranks)]

    def start(self, start_processes: Callable[..., Any], **given: Any) -> Any:
        from torch.distributed.elastic.utils import macros

        for number, rank in enumerate(self._ranks):
            node, local_rank = divmod(rank, self._on_each_node)
            variables = given["envs"][number]
            if variables["LOCAL_RANK"] == str(number):
                variables["LOCAL_RANK"] = str(local_rank)
            else:  # with --virtual-local-rank, each worker sees one GPU
                variables["CUDA_VISIBLE_DEVICES"] = str(local_rank)
            own = dataclasses.replace(self._settings, live_ranks=self.live)
            if self._nodes > 1:
                own = dataclasses.replace(own, node=node, nodes=self._nodes)
                variables |= {"GROUP_RANK": str(node), "NODE_RANK": str(node), "GROUP_WORLD_SIZE": str(self._nodes)}
            variables |= own.to_environment()
            given["args"][number] = tuple(macros.substitute(list(self._arguments), str(local_rank)))
        return start_processes(**given)
