"""The warnings for a job that ran to its end."""

from __future__ import annotations

from collections.abc import Iterator

from drygpu.diagnose import faults, rank_devices
from drygpu.diagnose.cluster import Cluster, line_of
from drygpu.diagnose.hangs import causes, groups, pairing
from drygpu.diagnose.silent import (
    concurrent_file_write,
    gather_without_gradient,
    padded_samples_in_metric,
    repeated_data,
    replicas_diverge,
    uneven_shards,
)
from drygpu.findings import Finding


def warnings(cluster: Cluster) -> list[Finding]:
    """Those that spoil the results come before those that waste the machine."""
    found: list[Finding] = []
    for check in (
        pairing.warnings,
        replicas_diverge.warnings,
        gather_without_gradient.warnings,
        concurrent_file_write.warnings,
        uneven_shards.warnings,
        _buffered,
        groups.warnings,
        repeated_data.warnings,
        padded_samples_in_metric.warnings,
        rank_devices.warnings,
    ):
        with faults.guard(f"comparing the ranks with {check.__module__}"):
            found.extend(check(cluster))
    return found


def _buffered(cluster: Cluster) -> Iterator[Finding]:
    for send in cluster.buffered[:1]:
        message = (
            f"Rank {send.rank}'s {send.name} to rank {send.peer} has no receive to meet it when it is needed. That "
            "passes only while the message fits NCCL's buffers, so it may hang at another size or on another network."
        )
        ranks = tuple(sorted({each.rank for each in cluster.buffered}))
        yield Finding(causes.DEADLOCK, "warning", message, line_of(send.site), None, (), causes.PAIR_UP, ranks)
