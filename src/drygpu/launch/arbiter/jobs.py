"""The arbiter's state: which process is which rank of which job, and when a proved hang is reported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from drygpu.diagnose.cluster import Cluster, Hang
from drygpu.launch.arbiter import export
from drygpu.launch.arbiter.lateness import Lateness
from drygpu.launch.arbiter.matching import Job, Operation, Rank
from drygpu.launch.arbiter.proof import Proof, settle
from drygpu.machine.start.children import is_running
from drygpu.protocol import wire
from drygpu.protocol.site import CallStack

# In seconds. A proof is certain at once, and these delays only make the report better.
_GRACE = 0.5  # for a launcher to end its ranks itself, if one of them is failing
_GRACE_FOR_RUNNING = 1.0  # for the ranks that still compute to reach a call, so that the table shows where they stand
_GRACE_AFTER_CRASH = 3.0  # for a launcher to end the ranks that wait for one that has crashed
_LOOK_INTERVAL = 0.25  # between looks at the ranks' processes, each of which takes several system calls for each rank


@dataclass(eq=False)
class Process:
    tell: Callable[[tuple[Any, ...]], None]
    pid: int | None = None
    sites: dict[int, CallStack] = field(default_factory=dict)
    memberships: list[tuple[Job, Rank]] = field(default_factory=list)  # the last is the current one


class Jobs:
    def __init__(self, folder: str = "") -> None:
        self.jobs: list[Job] = []
        self.verdicts: dict[Job, Hang | None] = {}  # None once `take` has returned the hang
        self.lateness = Lateness(folder)
        self.most_ranks = self._earlier_collectives = 0
        self.hung = False
        self._processes: set[Process] = set()
        self._stuck_since: dict[Operation, float] = {}
        self._next_look = 0.0

    @property
    def anyone_waits(self) -> bool:
        return any(rank.waits for job in self.jobs for rank in job.ranks.values())

    @property
    def collectives(self) -> int:
        return self._earlier_collectives + sum(job.matched for job in self.jobs)

    def take(self) -> tuple[list[Hang], list[Cluster]]:
        """The new hangs, and the healthy jobs that have changed. A job that has ended is then forgotten."""
        hangs = list(filter(None, self.verdicts.values()))
        self.verdicts = dict.fromkeys(self.verdicts)
        healthy = []
        for job in self.jobs:
            # A job that hung or crashed gets no warnings, which would draw attention from the failure.
            broke_off = job in self.verdicts or any(rank.crashed for rank in job.ranks.values())
            if job.changed and job.size > 1 and not broke_off:
                healthy.append(export.cluster(job, ()))
            job.changed = False
        self._keep([job for job in self.jobs if len(job.ranks) < len(job.live) or not _is_over(job)])
        return hangs, healthy

    def _keep(self, jobs: list[Job]) -> None:
        for job in self.jobs:
            self._earlier_collectives, job.matched = self._earlier_collectives + job.matched, 0
        self.jobs = jobs

    def hear(self, process: Process, message: Any, now: float) -> None:
        if isinstance(message, wire.Join):
            return self._join(process, message, now)
        if isinstance(message, wire.Define):
            process.sites[message.number] = message.site
            return None
        if not process.memberships:
            return None
        job, rank = process.memberships[-1]
        job.changed |= isinstance(message, wire.Post | wire.Note)
        if isinstance(message, wire.Post):
            if job not in self.jobs:  # it outlived a reset
                self.jobs.append(job)
            job.post(rank, message, process.sites.get(message.site, CallStack()))
        elif isinstance(message, wire.Collected):
            job.collected(rank, message.operation)
        elif isinstance(message, wire.Wait):
            rank.waits[message.thread], rank.last_wait = message, message.operation
        elif isinstance(message, wire.Resume):
            rank.waits.pop(message.thread, None)
        elif isinstance(message, wire.Serves) and message.users == job.size:
            job.stores.add(message.store)
        elif isinstance(message, wire.Unset) and message.operation in rank.open:
            rank.open[message.operation].unset_at = message.time
        elif isinstance(message, wire.Withdraw) and message.operation in rank.open:
            job.withdraw(rank.open[message.operation])
        elif isinstance(message, wire.Note):
            rank.notes[type(message.observation)][message.observation.key] = message.observation
        elif isinstance(message, wire.Patience):
            rank.timeouts[message.group] = message.seconds
        elif isinstance(message, wire.Leave):
            rank.left[message.group], rank.left_at[message.group] = message, now
        elif isinstance(message, wire.Exit):
            rank.clean = message.clean
            if not message.clean:
                self._explain_broken_gloo(job, rank)
        return None

    def died(self, process: Process) -> None:
        self._processes.discard(process)
        for _, rank in process.memberships:
            rank.dead = True
            rank.waits.clear()

    def judge(self, now: float) -> None:
        if now >= self._next_look:
            self._next_look = now + _LOOK_INTERVAL
            self._look_at_processes()
            self.lateness.look(self.jobs, now)
        earlier, self._stuck_since = self._stuck_since, {}
        for job in self.jobs:
            if job in self.verdicts or not any(rank.waits for rank in job.ranks.values()):
                continue
            proof = settle(job, now)
            awaited = (rank.open.get(wait.operation) for rank in proof.stuck for wait in rank.waits.values())
            since = {each: earlier.get(each, now) for each in awaited if each is not None and each in proof.doomed}
            self._stuck_since |= since
            # A key that was set just before its rank blocked takes a moment to be seen.
            confirmed = all(each.unset_at > at + _GRACE for each, at in since.items() if each.awaits_key)
            if since and confirmed:
                self._conclude(job, proof, now, now - min(since.values()))

    def reset(self) -> None:
        for job in self.jobs:
            for rank in job.ranks.values():
                if rank.waits or job in self.verdicts:
                    job.abort(rank, "drygpu ended this call, because the ranks hang")
                rank.notes.clear()
            job.pairings, job.buffered = {}, {}
        # A job that some ranks have yet to join must still be found by them.
        self._keep([job for job in self.jobs if len(job.ranks) < len(job.live) and not _is_over(job)])
        self.verdicts, self.hung = {}, False

    def _join(self, process: Process, join: wire.Join, now: float) -> None:
        for _, former in process.memberships[-1:]:
            former.left.setdefault(None, wire.Leave(None))
            former.left_at.setdefault(None, now)
            former.clean = True
        fitting = (job for job in self.jobs if (job.meeting, job.size) == (join.meeting, join.size))
        job = next((job for job in fitting if join.rank not in job.ranks and _admits(job)), None)
        if job is None:
            self.jobs.append(job := Job(join.meeting, join.size, join.agent, join.live))
        job.ranks[join.rank] = rank = Rank(join.rank, process.tell, join.node, join.pid)
        self.most_ranks = max(self.most_ranks, len(job.ranks))
        process.pid = join.pid
        process.memberships.append((job, rank))
        self._processes.add(process)

    def _conclude(self, job: Job, proof: Proof, now: float, stuck_for: float) -> None:
        ranks = job.ranks.values()
        if crashed := [rank.number for rank in ranks if rank.crashed]:
            # The crash is the finding. If no launcher ends the others, they fail as they would on a lost connection.
            if stuck_for >= _GRACE_AFTER_CRASH:
                for rank in proof.stuck:
                    job.abort(
                        rank, f"NCCL error: remote process exited (ncclRemoteError): rank {crashed[0]} has failed"
                    )
            return
        if len(job.live) < job.size and not Proof(job, now, keys=False).stuck:
            for wait in (each for each in proof.doomed if each.awaits_key):
                wait.rank.tell(wire.Abort(wait.post.number, wire.NO_LIVE_RANK_SETS_IT))
            return
        settled = all(rank in proof.stuck or rank.dead or rank.left for rank in ranks)
        if stuck_for >= (_GRACE if settled else _GRACE_FOR_RUNNING):
            self.verdicts[job] = export.hang(job, proof, certain=bool(Proof(job, now, lazy=True).stuck))
            self.hung = True

    def _explain_broken_gloo(self, job: Job, rank: Rank) -> None:
        """Where NCCL would wait for a rank that has left, gloo raises an error. The cause is the same."""
        others = [other for other in job.ranks.values() if other is not rank]
        gone = {other.number for other in others if other.clean or (other.clean is None and _left_without_error(other))}
        for operation in rank.open.values() if not any(other.crashed for other in others) else ():
            for slot in operation.unmatched:
                if slot.channel.gloo and operation.post.number == rank.last_wait and gone.intersection(slot.missing):
                    self.verdicts.setdefault(job, export.broken(job, slot))

    def _look_at_processes(self) -> None:
        """Find the ranks that have ended. Sockets miss one whose child inherited its socket, or that never joined."""
        for process in [process for process in self._processes if process.pid and not is_running(process.pid)]:
            self.died(process)
        for job in self.jobs:
            job.has_helpers = not job.awaits_key or any(map(_has_helpers, job.ranks.values()))
            if job.agent and len(job.ranks) < len(job.live) and any(rank.waits for rank in job.ranks.values()):
                with contextlib.suppress(psutil.Error):
                    job.absent = _absent(job, psutil.Process(job.agent))


def _absent(job: Job, agent: psutil.Process) -> set[int]:
    """torchrun starts all its ranks at once, so one that is not among its children has ended."""
    if "TORCHELASTIC_RUN_ID" in agent.environ():  # not torchrun, but a script that it runs for one rank
        return set()
    living = {child.environ().get("RANK") for child in agent.children() if is_running(child.pid)}
    if None in living or not all(rank.dead or str(rank.number) in living for rank in job.ranks.values()):
        return set()
    return {number for number in job.live if str(number) not in living and number not in job.ranks}


def _has_helpers(rank: Rank) -> bool:
    """Whether a rank has a child other than the workers of its loaders, which torch names."""
    try:
        children = [] if rank.dead else psutil.Process(rank.pid).children()
        return any(is_running(child.pid) and child.name() != "pt_data_worker" for child in children)
    except psutil.Error:  # one has just ended, so the answer waits for the next look
        return True


def _left_without_error(rank: Rank) -> bool:
    return None in rank.left and not rank.left[None].failing


def _admits(job: Job) -> bool:
    """Whether a new rank may belong to this job. It may be of a later run of the script, at the same port."""
    crashed = any(rank.crashed for rank in job.ranks.values())
    return not job.absent and not (crashed and _is_over(job))


def _is_over(job: Job) -> bool:
    return all(rank.dead or None in rank.left for rank in job.ranks.values())
