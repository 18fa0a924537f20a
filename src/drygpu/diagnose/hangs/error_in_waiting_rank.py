"""A rank that calls the others from a `finally` or `except` block can hang there, and its error is never shown."""

from __future__ import annotations

import dataclasses

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.errors import CAUSES
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import line_of, others
from drygpu.findings import Finding
from drygpu.protocol.observations import Handling
from drygpu.protocol.records import Record

KIND = "error-in-waiting-rank"
_FIX = "Mend this error. To keep the next one from hanging the job, call no other rank while it is being handled."


def put_first(cluster: Cluster, hang: Finding) -> Finding:
    """Makes the error the finding, unless all ranks have the same one: then it is not why they wait."""
    waiting = [rank for rank in cluster.ranks.values() if rank.call and rank.call.handling]
    handled = [(rank, note) for rank in waiting if (note := rank.noted(Handling).get(None))]
    if not handled:
        return hang
    rank, (error, traceback) = handled[0]
    detail = f"{traceback}\n\n{hang.detail}"
    if len(handled) == len(cluster.ranks) and len({note.error.crash for _, note in handled}) == 1:
        return dataclasses.replace(
            hang, message=f"The ranks are handling {error.headline}. {hang.message}", detail=detail
        )
    found = Finding(KIND, "error", f"{error.headline.rstrip('.!')}.", error.crash, error.crash, fix=_FIX)
    with faults.guard("explaining the error of a waiting rank"):
        for index in reversed(range(len(error.snapshot.errors) if error.snapshot else 0)):
            failure = Failure(Record(error, 0, 0.0, rank.rank, rank.node), index=index)
            if explained := next(filter(None, (cause(failure) for cause in CAUSES)), None):
                found = explained
                break
    message = f"{found.message} Rank {rank.rank} waits in {rank.call.title if rank.call else 'a call'} while it "
    message += "handles this error, so the job hangs and the error is never shown."
    related = others(
        [found.cause, found.crash], *found.related, line_of(rank.position, f"rank {rank.rank} waits here"), hang.crash
    )
    return dataclasses.replace(
        found, severity="error", message=message, related=related, ranks=(rank.rank,), detail=detail
    )
