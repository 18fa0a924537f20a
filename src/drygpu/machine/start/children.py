"""What a process does to its children: it starts them, signals them, and hears of their failure.

This runs in every Python process of a run, since a parent need not import torch. So it imports little until needed.
"""

from __future__ import annotations

import _posixsubprocess
import _thread
import os

from drygpu.machine import bootstrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

OWNER = "DRYGPU_OWNER"  # the process id of the pytest above this process
SITE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "site")

_last_waited: dict[int, int] = {}  # for each thread, the child that it last waited for
# Each is called with the children whose failure has become an exception.
failure_listeners: list[Callable[[tuple[int, ...]], None]] = []


def install(settings: str) -> None:
    first = not bootstrap.at_start
    bootstrap.at_start.update({name: bootstrap.variable(name) for name in (bootstrap.CACHE, bootstrap.FLAGS)})
    bootstrap.at_start[bootstrap.SETTINGS] = settings
    if not first:
        return
    before(os, "kill", _killing)
    before(os, "killpg", lambda group, number: _killing(-group if group else 0, number))
    _rewrite(os, "execve", 2, "env", _with_devices)
    _rewrite(os, "posix_spawn", 2, "env", _with_devices)
    _rewrite(os, "posix_spawnp", 2, "env", _with_devices)
    _rewrite(_posixsubprocess, "fork_exec", 5, "env_list", _list_with_devices)
    bootstrap.when_imported("subprocess", _watch_subprocess)
    bootstrap.when_imported("concurrent.futures.process", _watch_executor)


def before(owner: Any, name: str, observer: Callable[..., object]) -> None:
    """Call `observer` with the arguments of a function of the standard library, before each call of it."""
    original = getattr(owner, name)

    def observed(*arguments: Any, **keywords: Any) -> Any:
        try:
            observer(*arguments, **keywords)
        except Exception:
            # Bad arguments may be the reason. Then the real function raises its own error, and drygpu has no fault.
            result = original(*arguments, **keywords)
            _records().write_fault(f"observing {name}")
            return result
        return original(*arguments, **keywords)

    _replace(owner, name, observed)


def _rewrite(owner: Any, name: str, position: int, keyword: str, change: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)

    def rewritten(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > position:
            arguments = (*arguments[:position], change(arguments[position]), *arguments[position + 1 :])
        elif keyword in keywords:
            keywords[keyword] = change(keywords[keyword])
        return original(*arguments, **keywords)

    _replace(owner, name, rewritten)


def _replace(owner: Any, name: str, function: Any) -> None:
    """Replace a function. The new one takes the old one's names, so that pickle finds it for `Process(target=...)`."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__wrapped__ = owner.__name__, getattr(owner, name)
    setattr(owner, name, function)


def _records() -> Any:
    from drygpu.protocol import records
    from drygpu.settings import Settings

    if records.folder() is None:
        records.start(Settings.from_text(bootstrap.at_start[bootstrap.SETTINGS]))
    return records


# ---- Starting


def _with_devices(given: Mapping[Any, Any] | None) -> dict[str, str]:
    """The environment of a child, with whatever the program left out that brings it the virtual GPUs."""
    variables = {
        os.fsdecode(name): os.fsdecode(text) for name, text in (os.environ if given is None else given).items()
    }
    for name in (OWNER, *bootstrap.at_start):
        if value := bootstrap.variable(name):
            variables.setdefault(name, value)
    path = variables.get("PYTHONPATH")
    if SITE not in (path or "").split(os.pathsep):
        variables["PYTHONPATH"] = SITE + os.pathsep + path if path else SITE
    return variables


def _list_with_devices(given: list[bytes] | None) -> list[bytes] | None:
    if given is None and bootstrap.SETTINGS in os.environ and SITE in os.environ.get("PYTHONPATH", ""):
        return None
    variables = None if given is None else dict(entry.partition(b"=")[::2] for entry in given)
    return [os.fsencode(f"{name}={text}") for name, text in _with_devices(variables).items()]


# ---- Signalling


def announce(pids: Iterable[int], number: int) -> None:
    """Record that these processes are about to get a signal, so that their end counts as one that was asked for."""
    from drygpu.protocol.events import Signalled

    records = _records()
    known = (pid for pid in pids if os.path.exists(f"{records.folder()}/{pid}{records.SUFFIX}"))
    if targets := tuple(pid for pid in known if pid != os.getpid() and is_running(pid)):
        records.write(Signalled(targets, int(number)))


def _killing(pid: int, number: int) -> None:
    if number and pid > 0:
        announce([pid], number)
    elif number:
        announce([each for each in _recorded_pids() if _group_of(each) == (-pid or os.getpgrp())], number)


def _recorded_pids() -> set[int]:
    """The processes of the run that have written a record."""
    records = _records()
    names = os.listdir(records.folder()) if os.path.isdir(records.folder()) else []
    return {int(name.partition(".")[0]) for name in names if name.endswith(records.SUFFIX)}


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _stat_fields(pid: int) -> list[bytes]:
    """The fields of Linux's `stat` file, from the state on. Empty for a process that is gone, and on macOS."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def is_running(pid: int) -> bool:
    return _stat_fields(pid)[:1] != [b"Z"] and _group_of(pid) is not None


def ancestors() -> tuple[int, ...]:
    """Their process ids, the parent's first. macOS tells only the parent's."""
    found = [os.getppid()]
    while found[-1] > 1 and (facts := _stat_fields(found[-1])):
        found.append(int(facts[1]))
    return tuple(found)


# ---- A child's failure


def raised(pids: Iterable[int], *, restart: bool = False) -> None:
    """Record that this process got these children's failure as an exception. If it ends well, it has caught it."""
    from drygpu.machine.start import lifetime
    from drygpu.protocol.events import Raised

    failed = tuple(pids)
    records = _records()
    lifetime.watch()
    records.write(Raised(failed, restart))
    for listener in failure_listeners:
        listener(failed)


def last_waited() -> int | None:
    return _last_waited.get(_thread.get_ident())


def _watch_subprocess(subprocess: Any) -> None:
    if hasattr(subprocess, "_fork_exec"):
        subprocess._fork_exec = _posixsubprocess.fork_exec

    def waiting(child: Any, *arguments: Any, **keywords: Any) -> None:
        _last_waited[_thread.get_ident()] = child.pid

    def failed(*arguments: Any, **keywords: Any) -> None:
        # A tool such as pip may meet many failed commands, in a run in which nothing has imported torch.
        if (pid := last_waited()) and _recorded_pids():
            raised([pid])

    before(subprocess.Popen, "wait", waiting)
    before(subprocess.Popen, "poll", waiting)
    before(subprocess.CalledProcessError, "__init__", failed)


def _watch_executor(module: Any) -> None:
    before(module._ExecutorManagerThread, "terminate_broken", lambda manager, cause: raised(list(manager.processes)))
