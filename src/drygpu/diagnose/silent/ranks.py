"""The warnings for a job that ran to its end."""

from __future__ import annotations

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.hangs import collective_order, new_group, send_recv_deadlock
from drygpu.diagnose.silent import (
    concurrent_file_write,
    crowded_gpu,
    gather_without_gradient,
    identical_batches,
    padded_samples_in_metric,
    replicas_diverge,
    sampler_without_set_epoch,
    uneven_steps,
)
from drygpu.findings import Finding


def warnings(cluster: Cluster) -> list[Finding]:
    """Those that spoil the results come before those that waste the machine."""
    found: list[Finding] = []
    for check in (
        collective_order.warnings,
        replicas_diverge.warnings,
        gather_without_gradient.warnings,
        concurrent_file_write.warnings,
        uneven_steps.warnings,
        send_recv_deadlock.warnings,
        new_group.warnings,
        sampler_without_set_epoch.warnings,
        identical_batches.warnings,
        padded_samples_in_metric.warnings,
        crowded_gpu.warnings,
    ):
        with faults.guard(f"comparing the ranks with {check.__module__}"):
            found.extend(check(cluster))
    return found
