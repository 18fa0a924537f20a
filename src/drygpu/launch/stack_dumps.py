"""Findings made from the stacks that processes dump: on request at a timeout, or by themselves at a fatal signal."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from drygpu import machine
from drygpu.findings import Finding, Location
from drygpu.launch import processes
from drygpu.launch.session import Session
from drygpu.machine.start.stack_dump import REQUEST, SUFFIX
from drygpu.protocol import records
from drygpu.protocol.records import Record
from drygpu.report.terminal import spans
from drygpu.usercode import is_user_file

Stack = tuple[Location, ...]  # innermost first; each note is the function's name

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_MACHINE = os.path.dirname(machine.__file__) + os.sep
_PATIENCE = 1.0
_CRASH_FIX = (
    "Look for a fault in compiled code that this line calls. If the program runs on the CPU without drygpu, "
    "the fault may be drygpu's: please report it."
)


def request(folder: str, living: Iterable[psutil.Process], patience: float = _PATIENCE) -> dict[int, str]:
    """Ask each process that has imported torch for its threads' stacks."""
    asked = {process: path for process in living if (path := Path(folder, f"{process.pid}{SUFFIX}")).exists()}
    start = {process: len(_read(path)) for process, path in asked.items()}
    processes.send(asked, REQUEST)
    deadline = time.monotonic() + patience
    dumps: dict[int, str] = {}
    while asked and time.monotonic() < deadline:
        time.sleep(0.05)
        earlier, dumps = dumps, {process.pid: _read(path)[start[process] :] for process, path in asked.items()}
        if dumps == earlier and all(dumps.values()):
            break
    return dumps


def timeout_finding(session: Session, living: Sequence[psutil.Process], seconds: float) -> Finding:
    """Where every process was when time ran out. Nothing was proved, so no line is named as the cause."""
    dumps = request(session.folder, living)
    ranks = _ranks(records.read(session.folder))
    groups: dict[tuple[Stack, ...], list[int]] = {}
    for pid, dump in dumps.items():
        if threads := _telling(_threads(dump), is_rank=pid in ranks):
            groups.setdefault(threads, []).append(pid)
    ordered = sorted(groups.items(), key=lambda group: min(ranks.get(pid, len(dumps)) for pid in group[1]))
    sections = [_section(_who(pids, ranks), threads) for threads, pids in ordered]
    places = ((_user_line(threads[0]), _who(pids, ranks)) for threads, pids in ordered)
    return Finding(
        kind="timeout",
        severity="error",
        message=f"The program was still running after {seconds:g} s. No hang was proved, so it may only be slow.",
        related=tuple(Location(place.file, place.line, f"{who} stood here") for place, who in places if place),
        fix="If these lines wait for something that never comes, mend that. Otherwise raise the time limit.",
        ranks=tuple(sorted({ranks[pid] for pid in dumps if pid in ranks})),
        detail="\n\n".join(filter(None, [session.arbiter.waiting(), *sections])) or None,
    )


def crash_findings(folder: str, written: Sequence[Record], status: int) -> list[Finding]:
    """A finding for each place where a process of a failed run died of a fault. `status` is Popen's."""
    ranks = _ranks(written)
    crashes: dict[tuple[str, Location | None], list[int]] = {}
    for path in sorted(Path(folder).glob(f"*{SUFFIX}")):
        dump = _read(path)
        if fatal := _FATAL.search(dump):
            place = next(filter(None, map(_user_line, _threads(dump[fatal.end() :], current_first=True))), None)
            crashes.setdefault((fatal[1], place), []).append(int(path.stem))
    if not crashes and -status in _FAULTS:
        crashes[signal.strsignal(-status) or str(-status), None] = []
    findings = [
        Finding(
            kind="crash-signal",
            severity="error",
            message=f"A process died of a signal: {name}.",
            crash=place,
            fix=_CRASH_FIX,
            ranks=tuple(sorted({ranks[pid] for pid in pids if pid in ranks})),
        )
        for (name, place), pids in crashes.items()
    ]
    if status == -signal.SIGKILL:
        fix = "If nobody killed it, the machine ran out of memory: virtual GPUs use the host's. Try a smaller batch."
        findings.append(Finding("crash-signal", "error", "The program was killed by SIGKILL.", fix=fix))
    return findings


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="ascii", errors="replace")
    return ""


def _ranks(written: Iterable[Record]) -> dict[int, int]:
    return {record["pid"]: record["rank"] for record in written if record["rank"] is not None}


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


def _telling(threads: list[Stack], *, is_rank: bool) -> tuple[Stack, ...]:
    """The threads that are in the user's code. Launchers and idle pools have none, and are left out."""
    return tuple(dict.fromkeys(filter(_user_line, threads))) or tuple(threads[: 1 if is_rank else 0])


def _who(pids: Sequence[int], ranks: dict[int, int]) -> str:
    known = {ranks[pid] for pid in pids if pid in ranks}
    if known:
        return f"rank{'s' if len(known) > 1 else ''} {spans(known)}"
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
    return path.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)
