"""The `drygpu` command. Each subcommand is a module with `add_arguments` and `main`, imported only when called."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from drygpu import __version__
from drygpu.protocol.status import CANNOT_WORK


class _Command(NamedTuple):
    module: str
    summary: str
    wrong_call: int = CANNOT_WORK


_COMMANDS = {
    "run": _Command("drygpu.launch.command", "run a program on virtual GPUs and explain what fails"),
    "fit": _Command("drygpu.launch.fit", "find the largest batch, or other setting, that fits the GPUs' memory"),
    "compare": _Command("drygpu.launch.compare.command", "show that several GPUs train the same model as one"),
    "check": _Command("drygpu.lint.command", "find device bugs in source files without running them", wrong_call=2),
    "demo": _Command("drygpu.demos.command", "watch a bundled bug being caught, then its fix pass"),
    "explain": _Command("drygpu.explain", "describe a kind of finding, with a failing example and the fix"),
    "doctor": _Command("drygpu.doctor", "say what works on this machine and how to mend the rest"),
}
_EXAMPLES = """\
examples:
  drygpu demo
  drygpu run train.py --epochs 1
  drygpu run --gpus 4 torchrun --nproc-per-node 4 train.py
  drygpu compare torchrun --nproc-per-node {gpus} train.py
  drygpu check src/
  drygpu explain unregistered-module
  pytest --drygpu 2

`drygpu COMMAND --help` lists a command's options."""


class _Parser(argparse.ArgumentParser):
    """Exits with the command's own status for a wrong call: under `run`, 2 would pass for the program's."""

    def __init__(self, prog: str, description: str, wrong_call: int) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=formatter, allow_abbrev=False)
        self._wrong_call = wrong_call

    def error(self, message: str) -> NoReturn:
        from drygpu.report.terminal import plain

        self.exit(self._wrong_call, f"{self.prog}: {plain(message)}\nSee `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = _choose_command(arguments[:1])
    command = _COMMANDS[name]
    module = importlib.import_module(command.module)
    parser = _Parser(f"drygpu {name}", f"{command.summary[0].upper()}{command.summary[1:]}.", command.wrong_call)
    module.add_arguments(parser)
    parse = getattr(module, "parse", argparse.ArgumentParser.parse_args)
    try:
        status: int = module.main(parse(parser, arguments[1:]))
        if sys.stdout is not None:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `drygpu explain timeout | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return status


def _choose_command(first: list[str]) -> str:
    parser = _Parser("drygpu", "Run multi-GPU PyTorch programs on a machine with no GPU.", CANNOT_WORK)
    parser.usage = "drygpu [--version] COMMAND [ARGS...]"
    listing = "".join(f"  {name:<9}{command.summary}\n" for name, command in _COMMANDS.items())
    parser.epilog = f"commands:\n{listing}\n{_EXAMPLES}"
    parser.add_argument("--version", action="version", version=f"drygpu {__version__}")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    name: str | None = parser.parse_args(first).command
    if name is None:
        parser.exit(CANNOT_WORK, parser.format_help())
    if name not in _COMMANDS:
        hint = f"Did you mean `drygpu run {name}`?" if name.endswith(".py") else f"Choose from {', '.join(_COMMANDS)}."
        parser.error(f"{name!r} is not a command. {hint}")
    return name
