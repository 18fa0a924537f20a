"""Where every rank stands, with one row for each group of like ranks."""

from __future__ import annotations

from drygpu.diagnose.cluster import Call, Cluster, Standing
from drygpu.diagnose.reporting import line_of, named
from drygpu.protocol.site import CallStack
from drygpu.usercode import short_path
from drygpu.wording import spans

_STATES = {
    "starting": "has not joined yet",
    "running": "is running",
    "left": "destroyed its process group",
    "exited": "has exited",
    "crashed": "has crashed",
    "absent": "exited before init_process_group",
    "waiting": "waits",
}


def render(cluster: Cluster) -> str:
    alike: dict[tuple[str, str], list[int]] = {}
    for standing in cluster.ranks.values():
        alike.setdefault(_row(standing, len(cluster.ranks)), []).append(standing.rank)
    rows = [("rank", "state", "at"), *((spans(ranks), *row) for row, ranks in alike.items())]
    widths = [max(len(row[column]) for row in rows) for column in range(2)]
    return "\n".join(f"{ranks:<{widths[0]}}  {state:<{widths[1]}}  {at}".rstrip() for ranks, state, at in rows)


def _row(standing: Standing, world: int) -> tuple[str, str]:
    call = standing.call
    if call is None or standing.state != "waiting":
        return _STATES[standing.state], _path(standing.site)
    place, blocked = _path(call.site), line_of(standing.site)
    if blocked and blocked != line_of(call.site):
        place += f", blocked at {short_path(blocked.file)}:{blocked.line}"
    return f"waits in {_described(call, world)}", place


def _described(call: Call, world: int) -> str:
    channel, signature = call.part.channel, call.part.signature
    words = [call.title, call.payload]
    if call.peer is not None:
        words.append(f"{'to' if call.part.call == 'send' else 'from'} rank {call.peer}")
    elif len(channel.members) < world:
        words.append(f"among {named(channel.members)}")
    if signature.root is not None:
        words.append(f"with root {signature.root}")
    if signature.reduction not in ("", "SUM"):
        words.append(f"with {signature.reduction}")
    if channel.gloo:
        words.append("on gloo")
    elif channel.purpose == "connect":
        words.append("(connecting)")
    return " ".join(filter(None, words))


def _path(site: CallStack) -> str:
    """The user's innermost line, and the one that called it."""
    return " < ".join(f"{short_path(frame.file)}:{frame.line}" for frame in site.frames[:-3:-1])
