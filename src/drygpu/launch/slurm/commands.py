"""SLURM's commands as the program finds them on its PATH. None of them reaches a real scheduler."""

from __future__ import annotations

import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from drygpu.findings import Finding
from drygpu.launch import environment
from drygpu.launch.slurm import hosts, request, steps, variables
from drygpu.launch.slurm.request import NotEmulated
from drygpu.protocol import records
from drygpu.protocol.status import CANNOT_WORK, Refusal
from drygpu.settings import Settings

_IN_JOB = "DRYGPU_IN_SLURM_JOB"
_QUERIES = ("sacct", "sinfo", "squeue", "sstat")


def main(name: str, words: Sequence[str]) -> int:
    settings = Settings.from_environment() or Settings()
    records.start(settings)
    try:
        return _run(name, words, settings)
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        if refusal.status == CANNOT_WORK:
            fix = "Start the job with `drygpu run sbatch SCRIPT`, and leave this part out for the run."
            records.write_finding(Finding("unsupported", "unsupported", str(refusal), fix=fix))
        return refusal.status


def _run(name: str, words: Sequence[str], settings: Settings) -> int:
    if name in ("module", "ml"):
        records.write_note("`module` did nothing: the job ran with the software that drygpu was started with.")
    elif name == "scontrol" and len(words) > 1 and words[0] == "show" and words[1] in ("hostname", "hostnames"):
        print(*hosts.expanded(",".join(words[2:]) or os.environ.get("SLURM_JOB_NODELIST", "")), sep="\n")
    elif name in _QUERIES or (name == "scontrol" and "show" in words):
        records.write_note(f"`{name}` printed nothing: there is no scheduler to ask.")
    elif name == "srun" and _IN_JOB in os.environ:
        return _step(words, settings)
    elif name in ("sbatch", "srun") and settings.is_slurm_job and _IN_JOB not in os.environ:
        return _job(name, words, settings)
    else:
        raise NotEmulated(f"`{' '.join([name, *words[:1]])}` here, and did not pass it to SLURM")
    return 0


def _job(name: str, words: Sequence[str], settings: Settings) -> int:
    job = request.of_job(name, words)
    os.environ.update(environment.for_children(settings))  # again, because /bin/sh drops the functions for bash
    os.environ.update(variables.for_job(job, settings), **{_IN_JOB: "1"})
    records.write_note("SLURM was drygpu's stand-in. Limits on time, CPUs and host memory were not applied.")
    if job.array:
        records.write_note("Only the first task of the job array ran.")
    if name == "srun":
        job.nodelist = job.exclude = None  # these name the real cluster's nodes
        return steps.run(job, settings)
    _keep_path_in_login_shell(job.command, settings)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the script would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(job.chdir or ".")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execv(job.command[0], job.command)
    except OSError as error:
        raise Refusal(f"sbatch: error: {error.filename or job.command[0]}: {error.strerror}", 1) from error


def _keep_path_in_login_shell(command: Sequence[str], settings: Settings) -> None:
    """With `#!/bin/bash -l`, the system's profile may replace PATH. bash reads BASH_ENV after it."""
    if Path(command[0]).name == "bash" and re.fullmatch(r"--login|-[a-zA-Z]*l[a-zA-Z]*", command[1]):
        own = os.environ.get("BASH_ENV")
        then = f'BASH_ENV={shlex.quote(own)}; [ ! -f "$BASH_ENV" ] || . "$BASH_ENV"' if own else "unset BASH_ENV"
        file = Path(str(settings.folder), "restore-path.sh")
        file.write_bytes(os.fsencode(f'PATH={shlex.quote(os.environ["PATH"])}:"$PATH"\n{then}\n'))
        os.environ["BASH_ENV"] = str(file)


def _step(words: Sequence[str], settings: Settings) -> int:
    step = request.parse("srun", words)
    if step.container or step.container_image:
        records.write_note("`srun` ran its tasks outside their container.")
    return steps.run(step, settings)
