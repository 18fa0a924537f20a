"""Random programs of collectives, under random schedules, against a reference model that sees the whole program."""

import collections
import os
import random
from dataclasses import dataclass, replace

import pytest

from drygpu.launch.arbiter.jobs import Jobs, Process
from drygpu.protocol import wire

SMALL, LARGE = 4, 1 << 22


@dataclass(frozen=True, eq=False)
class Call:
    parts: tuple  # each (channel, seat, count)
    lane: object  # calls in one lane run in order
    awaited: bool  # everything later waits for it on the GPU
    used: bool  # the host waits for it


def draw(seed):
    """A healthy program, and more often than not a slip or two in it."""
    chance = random.Random(seed)
    world = chance.randint(2, 8)
    groups = [tuple(range(world))]
    groups += [
        tuple(sorted(chance.sample(range(world), chance.randint(2, world)))) for _ in range(chance.randint(1, 3))
    ]
    programs = [[] for _ in range(world)]

    def add(rank, parts, lane):
        awaited = chance.random() < 0.7
        programs[rank].append(Call(tuple(parts), lane, awaited, awaited and chance.random() < 0.4))

    for _ in range(chance.randint(1, 14)):
        name, members = chance.choice(list(enumerate(groups)))
        count, sort = chance.choice([SMALL, LARGE]), chance.random()
        if sort < 0.55:
            for seat, rank in enumerate(members):
                add(rank, [(wire.Channel(str(name), members, "collective"), seat, count)], name)
        elif sort < 0.85:
            ends = tuple(chance.sample(members, 2))
            for seat, rank in enumerate(ends):
                add(rank, [(wire.Channel(str(name), ends, "transfer"), seat, count)], (name, frozenset(ends)))
        else:
            ring = [wire.Channel(str(name), (rank, members[seat - 1]), "transfer") for seat, rank in enumerate(members)]
            for seat, rank in enumerate(members):
                add(rank, [(ring[(seat + 1) % len(ring)], 1, count), (ring[seat], 0, count)], name)
    for _ in range(chance.choice([0, 1, 1, 2])):
        if program := chance.choice(programs):
            at, slip = chance.randrange(len(program)), chance.choice(["skip", "leave", "swap", "swap", "swap", "size"])
            if slip == "skip":
                del program[at]
            elif slip == "leave":
                del program[at:]
            elif slip == "swap":
                program.insert(max(at - chance.randint(1, 2), 0), program.pop(at))
            else:
                program[at] = replace(
                    program[at], parts=tuple((c, seat, count + 1) for c, seat, count in program[at].parts)
                )
    return programs


def ahead_of(program, index):
    call = program[index]
    return [earlier for earlier in program[:index] if earlier.awaited or earlier.lane == call.lane]


def reference_ends(programs, buffering):
    """The nth call of each seat on a channel belong together. Mark what can end, until nothing more can."""
    meetings, earlier = collections.defaultdict(list), {}
    for program in programs:
        seen = collections.Counter()
        for index, call in enumerate(program):
            earlier[call] = ahead_of(program, index)
            for channel, seat, count in call.parts:
                meetings[channel, seen[channel, seat]].append((call, seat, count))
                seen[channel, seat] += 1
    ended = set()
    while True:
        started = {call for call in earlier if ended.issuperset(earlier[call])}
        waiting = set()
        for (channel, _), present in meetings.items():
            agreed = len({count for _, _, count in present}) == 1
            met = agreed and len(present) == len(channel.members) and all(call in started for call, _, _ in present)
            for call, seat, count in present:
                swallowed = buffering and agreed and channel.purpose == "transfer" and seat == 0 and count < LARGE
                if not met and not swallowed:
                    waiting.add(call)
        if started - waiting == ended:
            return len(ended) == len(earlier)
        ended = started - waiting


def rank_process(state, rank, world, program):
    """Speaks as a rank does. Yields whether it has moved."""
    ended = set()
    process = Process(lambda message: ended.add(message.operation))
    numbers = {call: number for number, call in enumerate(program, 1)}

    def wait(call):
        state.hear(process, wire.Wait(0, numbers[call]), 0)
        yield True
        while numbers[call] not in ended:
            yield False
        state.hear(process, wire.Resume(0), 0)

    yield True
    state.hear(process, wire.Join("here", rank, world, os.getpid(), 0), 0)
    for index, call in enumerate(program):
        parts = []
        for channel, seat, count in call.parts:
            name = "all_reduce" if channel.purpose == "collective" else ("send", "recv")[seat]
            parts.append(wire.Part(channel, seat, name, wire.Signature(channel.purpose, "float32", (count,), 4)))
        after = tuple(numbers[earlier] for earlier in ahead_of(program, index))
        state.hear(process, wire.Post(numbers[call], tuple(parts), after), 0)
        yield True
        if call.used:
            yield from wait(call)
    for call in program:
        yield from wait(call)
    state.hear(process, wire.Exit(True), 0)
    state.died(process)


def arbitrate(programs, seed):
    """An hour passes between any two steps, so any rank that is not blocked is a very slow one."""
    chance, state, now, idle = random.Random(seed), Jobs(), 0.0, 0
    running = [rank_process(state, rank, len(programs), program) for rank, program in enumerate(programs)]
    while running and not state.hung:
        process = chance.choice(running)
        moved = next(process, None)
        if moved is None:
            running.remove(process)
        idle = idle + 1 if moved is False else 0
        assert idle < 300, "a deadlock was not reported"
        now += 3600
        state._next_look = float("inf")
        state.judge(now)
    return "hang" if state.hung else "may hang" if state.jobs[0].buffered else "healthy"


def expected(programs):
    return "healthy" if reference_ends(programs, False) else "may hang" if reference_ends(programs, True) else "hang"


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_every_deadlock_is_reported_and_no_healthy_program_accused(first):
    verdicts = collections.Counter()
    for seed in range(first, first + 250):
        programs = draw(seed)
        verdicts[verdict := arbitrate(programs, seed)] += 1
        assert verdict == expected(programs), f"seed {seed}"
    assert min(verdicts["healthy"], verdicts["hang"]) > 50 and verdicts["may hang"] > 0, verdicts
