"""From a proved hang to its finding. The first rule that recognises the hang explains it."""

from __future__ import annotations

from drygpu.diagnose import duplicate_gpu, faults
from drygpu.diagnose.cluster import Cluster, Knot
from drygpu.diagnose.hangs import (
    collective_mismatch,
    collective_on_some_ranks,
    error_in_waiting_rank,
    new_group,
    scene,
    send_recv_deadlock,
    skipped_unit,
    store_key_never_set,
    table,
    unused_parameter,
)
from drygpu.diagnose.hangs.collective_order import SAME_CALLS
from drygpu.diagnose.hangs.divergence import SOME_RANKS
from drygpu.diagnose.reporting import Reason, line_of, others
from drygpu.findings import Finding

_ONLY_EAGER = (
    " A real host might run on here, since it does not wait for the GPU, but drygpu needs the result at once: "
    "this may hang, and the rest of the run was not checked."
)


def explain(cluster: Cluster, knot: Knot, *, certain: bool) -> Finding:
    """The proof stands whatever becomes of the search for its cause."""
    reason = Reason(SOME_RANKS, scene.describe(cluster, knot), None, SAME_CALLS)
    rules = (
        store_key_never_set.explain,
        new_group.explain,
        send_recv_deadlock.batched_and_single,
        duplicate_gpu.second_communicator,
        skipped_unit.explain,
        unused_parameter.explain,
        collective_mismatch.explain,
        send_recv_deadlock.ring,
        collective_on_some_ranks.explain,
    )
    for rule in rules:
        with faults.guard(f"explaining a hang with {rule.__module__}"):
            if found := rule(cluster, knot):
                reason = found
                break
    crash = line_of(knot.calls[0].site, f"rank {knot.calls[0].rank} waits here")
    hang = Finding(
        reason.kind,
        "error" if certain else "warning",
        reason.message + ("" if certain else _ONLY_EAGER),
        reason.cause,
        crash,
        others([reason.cause, crash], *reason.related),
        reason.fix,
        tuple(rank.rank for rank in cluster.ranks.values() if rank.state == "waiting"),
        table.render(cluster),
    )
    return error_in_waiting_rank.put_first(cluster, hang)
