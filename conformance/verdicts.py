"""Runs calls in forked workers, so that a crash or a sticky CUDA error spoils no other call.

A verdict is "ok", perhaps followed by a description of the result, or "Class: first line of the message".
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import TextIO

Verdicts = dict[str, str]  # by the name of the call
Score = tuple[str, bool]  # the figure that a call counts towards, and whether it agrees

CRASH, MISSING = "crash", "missing"
UNKNOWN = "unknown"  # the reference cannot judge this call, so it counts towards no figure
ON_ORACLE = hasattr(ctypes.CDLL(None), "oracle_launches")
_SECONDS = 120  # for one call; the slowest is a case that compiles


def verdict_of(call: Callable[[], str | None]) -> str:
    try:
        return f"ok {call() or ''}".strip()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {re.sub(r'(/[A-Za-z0-9_.+-]+){2,}/', '', first_line)[:160]}"


def outcome(verdict: str) -> str:
    """A verdict without the message, whose words may change between releases."""
    return verdict.partition(": ")[0]


def is_refusal(verdict: str) -> bool:
    return not verdict.startswith(("ok", CRASH, MISSING, UNKNOWN))


def same_outcome(figure: str) -> Callable[[str, str, str], Iterator[Score]]:
    def scores(name: str, wanted: str, got: str) -> Iterator[Score]:
        yield figure, outcome(wanted) == outcome(got)

    return scores


def in_workers(calls: Mapping[str, Callable[[], str]], *, alone: bool = False) -> Verdicts:
    """What each call returns. With `alone`, each has a process of its own. The caller must not have used CUDA."""
    todo = list(calls.values())
    verdicts: list[str] = []
    while len(verdicts) < len(todo):
        batch = todo[len(verdicts) :][: 1 if alone else None]
        reader, writer = os.pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                _work(batch, os.fdopen(writer, "w"))
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            for line in iter(pipe.readline, "\n"):  # not until the pipe closes: a call may leave children that hold it
                verdicts.append(json.loads(line) if line else CRASH)
                if not line:
                    break
        os.waitpid(pid, 0)
    return dict(zip(calls, verdicts, strict=True))


def _work(batch: list[Callable[[], str]], pipe: TextIO) -> None:
    for call in batch:
        signal.alarm(_SECONDS)
        verdict = call()
        print(json.dumps(verdict), file=pipe, flush=True)
        if re.search("device-side assert|illegal memory access", verdict):  # these errors stick
            break
    print(file=pipe, flush=True)


def count_gpus() -> int:
    """Asking in this process would deny CUDA to its forks."""
    import torch

    return int(in_workers({"count": lambda: str(torch.cuda.device_count())})["count"])
