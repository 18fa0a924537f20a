"""`drygpu fit`: the largest value of one setting with which a job fits its GPUs, found by bisection."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from drygpu import config
from drygpu.findings import Fit
from drygpu.launch import command, options, program
from drygpu.launch.option_values import BadValue
from drygpu.launch.options import parse
from drygpu.protocol import records, status
from drygpu.protocol.events import Failed
from drygpu.report.memory import headline

if TYPE_CHECKING:
    from drygpu.launch.run import Result

__all__ = ["add_arguments", "main", "parse"]

_OUT_OF_MEMORY = "CUDA out of memory"
_EPILOG = """\
Each {NAME} in the command is replaced by the value. Every run is made with --shapes-only.
The answer is written to standard output, as NAME=VALUE.

examples:
  drygpu fit --vary batch=1:64 --gpu-model H100 --steps 2 -- train.py --batch-size {batch}
  drygpu fit --vary length=1024:65536 --gpus 8 -- torchrun --nproc-per-node 8 train.py --length={length}

exit status: 0 if a value fits, and 1 if none does. A run that fails in another way ends the search with its status."""


class Span(NamedTuple):
    name: str
    low: int
    high: int


def _span(text: str) -> Span:
    match = re.fullmatch(r"([A-Za-z_][\w-]*)=([0-9]{1,15}):([0-9]{1,15})", text)
    if not match or int(match[2]) > int(match[3]):
        raise BadValue(f"{text!r} is not a name with a range of whole numbers, the lowest first, such as batch=1:64.")
    return Span(match[1], int(match[2]), int(match[3]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vary", type=_span, required=True, metavar="NAME=LOW:HIGH", help="the setting and its range")
    options.add_arguments(parser)
    parser.set_defaults(shapes_only=True)
    parser.usage, parser.epilog = "drygpu fit --vary NAME=LOW:HIGH [OPTIONS] [--] PROGRAM [ARGS...]", _EPILOG


def main(given: argparse.Namespace) -> int:
    return command.or_refusal(_fit, given)


def _fit(given: argparse.Namespace) -> int:
    name, low, high = given.vary
    if given.program and not any(f"{{{name}}}" in word for word in given.program):
        raise status.Refusal(f"the command has no {{{name}}}. Put that where the value belongs.")
    files = command.Files(given)
    files.clear()
    results: dict[int, Result] = {}
    fitting, too_large = low - 1, high + 1
    while too_large - fitting > 1:
        value = (fitting + too_large) // 2
        command.tell(f"trying {name}={value}; at most {(too_large - fitting - 1).bit_length()} runs are left")
        with tempfile.TemporaryFile() as output:
            results[value] = result = _trial(given, name, value, output)
            if _ran_out_of_memory(result):
                too_large = value
                command.tell(f"{name}={value} runs out of memory")
            elif result.report.outcome == "passed" and not result.status:
                fitting, fullest = value, max(result.report.memory, key=lambda gpu: gpu.allocated, default=None)
                command.tell(f"{name}={value} fits{f': {headline(fullest)}' if fullest else ''}")
            else:
                output.seek(0)
                shutil.copyfileobj(output, sys.stderr.buffer)
                files.deliver(result.report)
                command.tell(
                    f"the search ends, because the run with {name}={value} neither passed nor ran out of memory."
                )
                result.pass_on_interrupt()
                return result.exit_status() or status.CANNOT_WORK
    largest = fitting if fitting >= low else None
    result = results[max(fitting, low)]
    saved = files.deliver(dataclasses.replace(result.report, fit=Fit(name, largest)))
    if largest is None:
        command.tell(f"no value fits: even {name}={low} runs out of memory.")
        return status.FAILED
    command.tell(f"the largest {name} that fits is {largest}{', the end of the range' * (largest == high)}.")
    print(f"{name}={largest}")
    return result.exit_status(strict=given.strict) or (0 if saved else status.CANNOT_WORK)


def _trial(given: argparse.Namespace, name: str, value: int, output: IO[bytes]) -> Result:
    from drygpu.launch.run import run  # it needs POSIX, and `--help` does not need it

    words = [word.replace(f"{{{name}}}", str(value)) for word in given.program]
    resolved = program.resolve(words)
    settings = options.settings(argparse.Namespace(**vars(given) | {"program": words}))
    wanted = config.load(Path.cwd())
    with _redirected(output):
        return run(resolved, settings, wanted, tell=command.tell, timeout=given.timeout, keep_events=True)


def _ran_out_of_memory(result: Result) -> bool:
    """By the error itself, because the user may have switched the finding off."""
    errors = (each.event for each in records.of(Failed, result.events))
    return result.report.outcome == "failed" and any(each.ends and _OUT_OF_MEMORY in each.headline for each in errors)


@contextlib.contextmanager
def _redirected(output: IO[bytes]) -> Iterator[None]:
    """The program's output goes to the file. This process's own messages still reach the user."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(saved[2], "w", closefd=False, errors="backslashreplace") as errors, contextlib.redirect_stderr(errors):
        for descriptor in saved:
            os.dup2(output.fileno(), descriptor)
        try:
            yield
        finally:
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
    for copy in saved.values():
        os.close(copy)
