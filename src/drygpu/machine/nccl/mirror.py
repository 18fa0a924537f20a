"""Under --shapes-only only a few ranks of a job run, and calls are matched among these live ranks.

Every other rank is mirrored: it is taken to send whatever the nearest live rank of the group sends.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from drygpu.machine import patch, unsupported
from drygpu.machine.nccl import link
from drygpu.protocol import records, shapes, wire

live: tuple[int, ...] | None = None  # None while every rank of the job runs


def install() -> None:
    if link.settings.shapes_only:
        patch.wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", _for_live_ranks)
        patch.wrap(sys.modules["torch.distributed.distributed_c10d"], "_store_based_barrier", _unless_mirrored)
        patch.when_imported("torch.distributed.checkpoint.default_planner", _accept_missing_shards)


def join(rank: int, size: int) -> None:
    """Choose the live ranks. A mirrored rank exits here, if a launcher other than torchrun has started it."""
    global live
    settings = link.settings
    some_may_not_run = settings.shapes_only and (settings.live_ranks or settings.nodes > 1)
    chosen = shapes.live_ranks(settings, size, settings.nodes) if some_may_not_run else range(size)
    live = tuple(chosen) if len(chosen) < size else None
    if rank not in chosen:
        sys.stdout.flush()
        os._exit(0)
    os.environ.update({"TORCH_GLOO_LAZY_INIT": "1"} if live else {})  # or gloo would wait for every rank
    if live and records.is_new("mirrored", live, size):
        records.write(shapes.Mirrored(live, size))


def is_mirrored(rank: int) -> bool:
    return live is not None and rank not in live


def among(members: tuple[int, ...]) -> tuple[int, ...]:
    """The members that are live."""
    return members if live is None else tuple(members[seat] for seat in _live_seats(members, live))


@functools.lru_cache(maxsize=1024)
def _live_seats(members: tuple[int, ...], running: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(seat for seat, member in enumerate(members) if member in running)


@functools.lru_cache(maxsize=1024)
def _nearest_live(members: tuple[int, ...], running: tuple[int, ...]) -> tuple[int, ...]:
    """For each seat, the position of the nearest live one. Rank 0 has duties of its own, so it comes last."""
    seats = _live_seats(members, running)

    def remoteness(seat: int, position: int) -> tuple[bool, int]:
        return seats[position] != seat and not members[seats[position]], abs(seats[position] - seat)

    return tuple(min(range(len(seats)), key=functools.partial(remoteness, seat)) for seat in range(len(members)))


def narrowed(part: wire.Part) -> wire.Part:
    """The call as the arbiter sees it, among the live members alone."""
    members, signature = part.channel.members, part.signature
    if live is None or len(seats := _live_seats(members, live)) == len(members):
        return part
    if signature.expects:
        counts, expects = (tuple(sizes[seat] for seat in seats) for sizes in (signature.counts, signature.expects))
        signature = signature._replace(counts=counts, expects=expects)
    channel = part.channel._replace(members=among(members))
    return part._replace(channel=channel, seat=seats.index(part.seat), signature=signature)


def widened(members: tuple[int, ...], payloads: Sequence[wire.Payload]) -> Sequence[wire.Payload]:
    """A payload for every member, from those of the live ones."""
    if live is None or len(payloads) in (0, len(members)):
        return payloads
    return [payloads[position] for position in _nearest_live(members, live)]


def need(rank: int, what: str, instead: tuple[int, ...] = ()) -> NoReturn:
    """Stop, because a mirrored rank must really run. If drygpu chose the live ranks, it restarts the job with more."""
    together = tuple(sorted({*(live or ()), rank}))
    wanted = instead or together
    if link.settings.may_restart and len(wanted) <= shapes.MOST_CHOSEN_RANKS:
        sys.stdout.flush()
        records.write(shapes.NeedsRanks(wanted))
        threading.Event().wait()  # until the launcher ends this process
    unsupported.refuse(f"{what}, which does not run", f"Run it too: --live-ranks {','.join(map(str, together))}")


def need_peer(members: tuple[int, ...], seat: int, peer: int) -> NoReturn:
    """Sends and receives link the stages of a pipeline, whose ranks are evenly spaced. Each stage must run."""
    stages = members[:: abs(peer - seat)][: shapes.MOST_CHOSEN_RANKS]
    first_pipeline = tuple(sorted(stage - min(stages) for stage in stages))  # it stands for the other pipelines
    is_live = set(first_pipeline) <= set(live or ())
    need(members[peer], f"a transfer to or from rank {members[peer]}", () if is_live else first_pipeline)


def _for_live_ranks(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def _create_c10d_store(hostname: str, port: int, rank: int, world_size: int, *rest: Any, **named: Any) -> Any:
        join(rank, world_size)
        return create(hostname, port, rank, len(live) if live else world_size, *rest, **named)

    return _create_c10d_store


def _unless_mirrored(barrier: Callable[..., None]) -> Callable[..., None]:
    return functools.wraps(barrier)(lambda *given, **named: None if live else barrier(*given, **named))


def _accept_missing_shards(module: Any) -> None:
    """torch checks that a distributed checkpoint has every shard, and those of the mirrored ranks are missing."""

    def lenient(validate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: validate([], module.Metadata({})) if live else validate(*given)

    patch.wrap(module, "_validate_global_plan", lenient)
