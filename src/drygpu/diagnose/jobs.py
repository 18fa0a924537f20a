"""From what the arbiter knows about its jobs to findings."""

from __future__ import annotations

from collections.abc import Sequence

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster, Hang
from drygpu.diagnose.hangs import causes
from drygpu.diagnose.silent import ranks
from drygpu.findings import Finding


def findings(hangs: Sequence[Hang], healthy: Sequence[Cluster]) -> list[Finding]:
    """The hangs, and then the warnings for the jobs that did not break off. It never raises."""
    with faults.collected() as found:
        for hang in hangs:
            with faults.guard("describing a hang"):
                found.append(causes.explain(hang.cluster, hang.knot, certain=hang.certain))
        warnings = [warning for cluster in healthy for warning in ranks.warnings(cluster)]
    first: dict[object, Finding] = {}
    return [*found, *(each for each in warnings if first.setdefault((each.kind, each.cause), each) is each)]
