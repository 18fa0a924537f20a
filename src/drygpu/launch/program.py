"""From what the user typed as PROGRAM to a command that can start, or a reason why it cannot."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from drygpu.launch import environment
from drygpu.launch.slurm import request
from drygpu.protocol.status import CANNOT_EXECUTE, NOT_FOUND, Refusal

_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


def resolve(program: Sequence[str]) -> list[str]:
    """The command for a `.py` file, `-m module` or any other command, each followed by its arguments."""
    if not program:
        raise Refusal("name the program to run, as in `drygpu run train.py`.")
    first = program[0]
    if slurm_job(program):
        return [str(environment.SLURM_COMMANDS / os.path.basename(first)), *program[1:]]
    if first.startswith("-m"):
        return _module(first[2:], program[1:]) if first != "-m" else _module("".join(program[1:2]), program[2:])
    if first.endswith(".py") and (os.path.lexists(first) or not shutil.which(first)):
        _check_file(first, os.R_OK)
        return [python(), *(["--"] if first.startswith("-") else []), *program]
    if os.sep in first:
        _check_file(first, os.X_OK)
    elif not shutil.which(first) and first != "nvidia-smi":  # drygpu supplies that command
        hint = f"For the file in this folder, write ./{first}." if os.path.isfile(first) else "Check the name and PATH."
        raise Refusal(f"{first!r}: command not found. {hint}", NOT_FOUND)
    return list(program)


def slurm_job(program: Sequence[str]) -> request.Request | None:
    """What the command asks of SLURM, if it is `sbatch` or `srun`."""
    name = os.path.basename(program[0]) if program else ""
    return request.of_job(name, program[1:]) if name in ("sbatch", "srun") else None


def is_torchrun(command: Sequence[str]) -> bool:
    modules = (("-m", "torch.distributed.run"), ("-m", "torch.distributed.launch"))
    return os.path.basename(command[0]) == "torchrun" or tuple(command[1:3]) in modules


def uses_this_python(command: Sequence[str]) -> bool:
    """Whether the command is this environment's Python or one of its scripts, so that the core can be built first."""
    path = shutil.which(command[0]) or command[0]
    try:
        with open(path, "rb") as file:
            if file.read(2) == b"#!":
                path = os.fsdecode(file.readline(4096).strip())
        same_folder = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)
        return same_folder and os.path.samefile(path, sys.executable)
    except (OSError, ValueError):
        return False


def _module(name: str, arguments: Sequence[str]) -> list[str]:
    if not name:
        raise Refusal("-m needs the name of a module, as in `drygpu run -m pytest`.")
    interpreter, package = python(), name.partition(".")[0]
    if interpreter == sys.executable and not _is_importable(package):
        raise Refusal(f"no module named {package!r} in this folder or in {interpreter}. Check the name.", NOT_FOUND)
    return [interpreter, "-m", name, *arguments]


def _is_importable(package: str) -> bool:
    local = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    return package.isidentifier() and bool(importlib.util.find_spec(package)) if local is None else True


def _check_file(path: str, access: int) -> None:
    if not os.path.exists(path):
        raise Refusal(f"{path!r}: no such file. Check the path.", NOT_FOUND)
    if os.path.isdir(path):
        raise Refusal(f"{path!r} is a folder. Name a file in it, or use -m for a package.", CANNOT_EXECUTE)
    if not os.access(path, access):
        advice = "Use chmod +x, or put its interpreter first." if access == os.X_OK else "Make it readable."
        raise Refusal(f"{path!r}: permission denied. {advice}", CANNOT_EXECUTE)


def python() -> str:
    """drygpu's own interpreter, unless only the one on PATH has torch, as after `pipx install`."""
    if importlib.util.find_spec("torch") is None:
        other = shutil.which("python") or shutil.which("python3")
        if other and subprocess.run([other, "-c", _HAS_TORCH], stdin=subprocess.DEVNULL).returncode == 0:
            return other
    return sys.executable
