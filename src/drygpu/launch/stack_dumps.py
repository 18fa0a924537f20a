"""The stacks that processes dump: on request at a timeout, or by themselves at a fatal signal."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import psutil

from drygpu import machine
from drygpu.findings import Finding, Location
from drygpu.machine.start.stack_dump import REQUEST, SUFFIX
from drygpu.usercode import is_user_file, short_path
from drygpu.wording import numbered

Stack = tuple[Location, ...]  # innermost first; each note is the function's name

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_MACHINE = os.path.dirname(machine.__file__) + os.sep
_PATIENCE = 1.0  # seconds. A process answers at once unless it is stopped or exiting, and then it never does


def ask(folder: str, pid: int) -> Callable[[], Location | None]:
    """Ask a process for its stacks without waiting. The function that is returned gives the user's line in them."""
    dump = _ask(folder, pid)
    return lambda: next(filter(None, map(_user_line, _threads(dump()))), None)


def request(folder: str, processes: Iterable[psutil.Process], patience: float = _PATIENCE) -> dict[int, str]:
    """Ask each process that has imported torch for its threads' stacks, and wait for them."""
    asked = {each.pid: _ask(folder, each.pid) for each in processes if Path(folder, f"{each.pid}{SUFFIX}").exists()}
    deadline = time.monotonic() + patience
    dumps: dict[int, str] = {}
    while asked and time.monotonic() < deadline:
        time.sleep(0.05)
        earlier, dumps = dumps, {pid: dump() for pid, dump in asked.items()}
        if dumps == earlier and all(dumps.values()):
            break
    return dumps


def timeout_finding(dumps: dict[int, str], ranks: dict[int, int], table: str | None, seconds: float) -> Finding:
    """Where every process was when time ran out. Nothing was proved, so no line is named as the cause."""
    groups: dict[tuple[Stack, ...], list[int]] = {}
    for pid, dump in dumps.items():
        if threads := _user_threads(_threads(dump), is_rank=pid in ranks):
            groups.setdefault(threads, []).append(pid)
    ordered = sorted(groups.items(), key=lambda group: min(ranks.get(pid, len(dumps)) for pid in group[1]))
    sections = [_section(_who(pids, ranks), threads) for threads, pids in ordered]
    places = ((_user_line(threads[0]), _who(pids, ranks)) for threads, pids in ordered)
    return Finding(
        kind="timeout",
        severity="warning",
        message=f"The program was still running after {seconds:g} s. No hang was proved, so it may only be slow.",
        related=tuple(Location(place.file, place.line, f"{who} stood here") for place, who in places if place),
        fix="If these lines wait for something that never comes, mend that. Otherwise raise the time limit.",
        ranks=tuple(sorted({ranks[pid] for pid in dumps if pid in ranks})),
        detail="\n\n".join(filter(None, [table, *sections])) or None,
    )


def place_of_fault(folder: str, pid: int) -> Location | None:
    """The user's line at which a process died of a fault."""
    dump = _read(Path(folder, f"{pid}{SUFFIX}")).partition("Fatal Python error: ")[2]
    return next(filter(None, map(_user_line, _threads(dump, current_first=True))), None)


def _ask(folder: str, pid: int) -> Callable[[], str]:
    path = Path(folder, f"{pid}{SUFFIX}")
    start = len(_read(path))
    with contextlib.suppress(OSError):
        os.kill(pid, REQUEST)
    return lambda: _read(path)[start:]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="ascii", errors="replace")
    return ""


def _threads(dump: str, *, current_first: bool = False) -> list[Stack]:
    """faulthandler's text as stacks, the main thread's first."""
    blocks = dump.split("\n\n")[::-1]
    if current_first:
        blocks.sort(key=lambda block: not block.lstrip().startswith("Current thread"))
    stacks = (
        tuple(Location(_unescape(file), int(line), _unescape(name)) for file, line, name in _FRAME.findall(block))
        for block in blocks
    )
    return [stack for stack in stacks if stack]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(next(filter(None, match.groups())), 16)), text)


def _user_line(stack: Stack) -> Location | None:
    return next((Location(frame.file, frame.line) for frame in stack if is_user_file(frame.file)), None)


def _user_threads(threads: list[Stack], *, is_rank: bool) -> tuple[Stack, ...]:
    """The threads that are in the user's code. Launchers and idle pools have none, and are left out."""
    return tuple(dict.fromkeys(filter(_user_line, threads))) or tuple(threads[: 1 if is_rank else 0])


def _who(pids: Sequence[int], ranks: dict[int, int]) -> str:
    if known := {ranks[pid] for pid in pids if pid in ranks}:
        return numbered("rank", known)
    return f"process{'es' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"


def _section(who: str, threads: Sequence[Stack]) -> str:
    """The user's frames, and the library's innermost one, which says what is being waited for."""
    lines = []
    for index, stack in enumerate(threads):
        lines.append(f"{who}, {'another thread' if index else 'innermost call last'}:")
        visible = (frame for frame in stack if not frame.file.startswith(_MACHINE))
        shown = [frame for depth, frame in enumerate(visible) if depth == 0 or is_user_file(frame.file)]
        lines += [f"  {_short(frame.file)}:{frame.line} in {frame.note}" for frame in reversed(shown)]
    return "\n".join(lines)


def _short(path: str) -> str:
    return short_path(path.rpartition("-packages" + os.sep)[2])
