"""What the processes of a run record about themselves. A `Finding` is an event too, and so is each observation."""

from __future__ import annotations

from typing import Literal, NamedTuple

from drygpu.findings import Location
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Snapshot


class Started(NamedTuple):
    """This process has the virtual GPUs, or is the parent of one that failed."""

    ancestors: tuple[int, ...] = ()  # process ids, the parent first
    owner: int | None = None  # the pytest process above it: several may share a run, and each judges its own
    forked: bool = False


class Ended(NamedTuple):
    """A process that SIGKILL ends has no such event."""

    status: int  # negative for a signal
    sender: int = 0  # the process that sent the signal, if one did


class UsedGpu(NamedTuple):
    gpu: int  # physical, whatever CUDA_VISIBLE_DEVICES says


class Note(NamedTuple):
    """Something ran another way than on a GPU."""

    text: str


class Broken(NamedTuple):
    """drygpu could not work in this process, which ended for that reason."""

    message: str


# What an error ends. "exit": the process called `exit` while handling it, which counts if the status stays bad.
# "task": a pool's task, whose error waits for the program to ask. "step": a test or a notebook cell.
# "repaired": it would have ended something, but for --keep-going.
Ends = Literal["process", "exit", "thread", "task", "step", "repaired"]


class Failed(NamedTuple):
    """An error. With `ends` of None it was only turned into text, as for a log or to hand it to another process."""

    ends: Ends | None
    headline: str  # its type and the first line of its message
    crash: Location | None
    snapshot: Snapshot | None
    handler: Site | None = None  # the user's line that turned it into text
    on_gpu: bool = False  # whether the thread that raised it had used a GPU
    hooked: bool = False  # whether the program has a `threading.excepthook` of its own


class Signalled(NamedTuple):
    """This process sent a signal to others of the run."""

    targets: tuple[int, ...]
    number: int


class Raised(NamedTuple):
    """This process got the failure of these children as an exception, or restarts them."""

    children: tuple[int, ...]
    restart: bool = False


class Retrieved(NamedTuple):
    """The program asked for the result of a task that failed."""

    error_type: str


class Expected(NamedTuple):
    """A test provoked these errors on purpose, and passed."""

    errors: tuple[tuple[int, float], ...]  # the process id and the time of each record
    processes: tuple[int, ...] = ()


class Progress(NamedTuple):
    steps: int  # of optimizers


class Stopped(NamedTuple):
    """This process has made the steps that --steps allows, and waits to be ended."""


class Functions(NamedTuple):
    """The user's functions as the process ends, each by its file and first line."""

    ran: tuple[tuple[str, int], ...]
    not_run: tuple[tuple[str, int], ...]
