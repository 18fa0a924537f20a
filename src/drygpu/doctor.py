"""`drygpu doctor`: tries each part for real, and says how to mend those that fail."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from drygpu import __version__, config
from drygpu.launch import program
from drygpu.report.terminal import plain
from drygpu.settings import SetupError

_ONE_PROCESS = """
import torch

x = torch.ones(2, device="cuda:0", requires_grad=True)
(x.to("cuda:1") * 3).sum().backward()
assert x.grad.tolist() == [3, 3]
"""
_TWO_RANKS = """
import os

import torch
import torch.distributed as dist


def work(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x)
    assert x.item() == 2
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""

# Some patches wait for their module to be imported. This imports torch's modules, so that their patches show.
_PATCHES = """
import contextlib
import importlib

import torch

from drygpu.machine import patch

torch.ones(1, device="cuda")
for name in patch.awaited_modules():
    if name.startswith("torch."):
        with contextlib.suppress(ModuleNotFoundError):  # not in this release
            importlib.import_module(name)
for name, how in sorted(patch.TABLE.items()):
    print(f"{how:<9}{name}")
for name in patch.awaited_modules():
    print(f"{'later':<9}{name}")
"""


class Check(NamedTuple):
    state: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patches", action="store_true", help="only list the names that drygpu changes in torch")
    parser.epilog = "The exit status is 1 if something that drygpu needs does not work."


def main(options: argparse.Namespace) -> int:
    if options.patches:
        done = _run(_PATCHES)
        print(done.stdout, end="")
        print(done.stderr if done.returncode else "", end="", file=sys.stderr)
        return int(done.returncode != 0)
    failed = False
    for subject, text in _facts():
        print(f"{subject:<10}{plain(text)}")
    print(flush=True)
    for check in _checks():
        first, *rest = map(plain, check.text.splitlines())
        print(f"{check.state:<6}{check.subject:<16}{first}", *(" " * 22 + line for line in rest), sep="\n", flush=True)
        failed |= check.state == "FAIL"
    return int(failed)


def _facts() -> Iterator[tuple[str, str]]:
    yield "drygpu", f"{__version__} in {Path(__file__).parent}"
    yield "system", f"{platform.system()} {platform.machine()}"
    python = program.python()
    if python != sys.executable:
        yield "python", f"{python}, from PATH, because drygpu's own has no torch"
    else:
        from drygpu.machine.start import build

        yield "python", f"{platform.python_version()} at {python}"
        with contextlib.suppress(SetupError):  # the trial run reports this error, with the remedy
            yield from build.describe().items()


def _checks() -> Iterator[Check]:
    if sys.platform == "darwin":
        yield Check("note", "macOS", "drygpu is written for macOS too, but has never been tested on it.")
    devices = _try("run", _ONE_PROCESS, "autograd across two virtual GPUs")
    yield devices
    if devices.state == "ok":
        yield _try("distributed", _TWO_RANKS, "an NCCL all_reduce between two ranks")
    yield _checker()
    yield _configuration()
    yield _plugin()
    yield _isolated_children()


def _run(source: str) -> subprocess.CompletedProcess[str]:
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.py").write_text(source)
        command = [sys.executable, "-m", "drygpu", "run", "--timeout", "300", "trial.py"]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace")


def _try(subject: str, source: str, success: str) -> Check:
    done = _run(source)
    if done.returncode == 0:
        return Check("ok", subject, success)
    return Check("FAIL", subject, done.stderr.strip().removeprefix("drygpu: ") or f"exit status {done.returncode}")


def _checker() -> Check:
    if importlib.util.find_spec("libcst") is None:
        return Check("FAIL", "check", "libcst is missing. Install drygpu again, with its dependencies.")
    return Check("ok", "check", "needs neither torch nor a compiler")


def _configuration() -> Check:
    try:
        root = config.load(Path.cwd()).root
    except config.ConfigError as error:
        return Check("FAIL", "configuration", str(error))
    return Check("ok", "configuration", f"[tool.drygpu] in {root / 'pyproject.toml'}" if root else "none here")


def _plugin() -> Check:
    if importlib.util.find_spec("pytest") is None:
        return Check("note", "pytest", "not in drygpu's environment. `drygpu run -- pytest` reaches any other.")
    if not importlib.metadata.entry_points(group="pytest11", name="drygpu"):
        return Check("note", "pytest", "--drygpu needs drygpu installed by pip. `drygpu run -- pytest` works now.")
    return Check("ok", "pytest", "the --drygpu option is installed")


def _isolated_children() -> Check:
    if any(Path(folder, "drygpu.pth").exists() for folder in (*site.getsitepackages(), site.getusersitepackages())):
        return Check("ok", "children", "reached even with `python -I` or another PYTHONPATH")
    advice = "not reached with `python -I` or another PYTHONPATH, as drygpu.pth is missing. Install drygpu by pip."
    return Check("note", "children", advice)
