"""What a job or one of its steps asks for, from the options of `sbatch` and `srun` and from `#SBATCH` lines."""

from __future__ import annotations

import argparse
import itertools
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from drygpu.launch import option_values
from drygpu.protocol.status import NOT_FOUND, Refusal

# The other options must be known too, to tell where the command begins. A letter after a colon is the short form.
_WITH_VALUE = """account:A acctg-freq array:a batch bb bbf begin:b chdir:D cluster-constraint clusters:M comment
    constraint:C container container-id container-image container-mounts container-name container-workdir container-env
    core-spec:S cores-per-socket cpu-bind cpu_bind cpu-freq cpus-per-gpu deadline delay-boot dependency:d distribution:m
    epilog error:e exclude:x export export-file extra extra-node-info:B gid gpu-bind gpu-freq gres gres-flags hint
    input:i job-name:J jobid licenses:L mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus mpi
    network nodelist:w ntasks-per-core ntasks-per-socket open-mode output:o partition:p prefer priority profile prolog
    qos:q reservation segment signal sockets-per-node switches task-epilog task-prolog thread-spec threads-per-core
    time:t time-min tmp tres-bind uid wait-all-nodes wckey wrap gpus:G gpus-per-node gpus-per-task accel-bind
    kill-on-invalid-dep"""
_SWITCHES = """contiguous exact exclusive get-user-env hold:H ignore-pbs label:l nice no-kill:k no-requeue overcommit:O
    overlap oversubscribe:s parsable preserve-env:E propagate pty quiet:Q reboot requeue spread-job unbuffered:u
    use-min-nodes verbose:v container-writable container-mount-home no-container-mount-home container-remap-root"""
_NOT_EMULATED = "gpus-per-socket multi-prog nodefile ntasks-per-gpu tres-per-task".split()


class NotEmulated(Refusal):
    """SLURM would do this, and drygpu cannot."""

    def __init__(self, what: str) -> None:
        super().__init__(f"drygpu cannot emulate {what}.")


class Request(argparse.Namespace):
    """Each option under its long name, or None. `command` is what follows them."""

    def node_count(self) -> int:
        if self.nodes:
            return min(self.nodes, self.ntasks or self.nodes)
        return math.ceil(self.ntasks / self.ntasks_per_node) if self.ntasks and self.ntasks_per_node else 1

    def tasks_by_node(self) -> list[int]:
        nodes = self.node_count()
        tasks = self.ntasks or nodes * (self.ntasks_per_node or 1)
        if self.gpus and gpu_count(self.gpus_per_task) and not (self.ntasks or self.ntasks_per_node):
            tasks = max(gpu_count(self.gpus) // gpu_count(self.gpus_per_task), nodes)
        if self.ntasks_per_node and tasks > nodes * self.ntasks_per_node:
            raise Refusal(f"{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node={self.ntasks_per_node}.")
        return [tasks // nodes + (node < tasks % nodes) for node in range(nodes)]

    def gpus_on_node(self) -> int | None:
        """None if nothing is said about GPUs."""
        if each_node := self.gpus_per_node or self._gres():
            return gpu_count(each_node)
        if self.gpus:
            return math.ceil(gpu_count(self.gpus) / self.node_count())
        return gpu_count(self.gpus_per_task) * max(self.tasks_by_node()) if self.gpus_per_task else None

    def gpu_type(self) -> str:
        asked = self.gpus_per_node or self._gres() or self.gpus or self.gpus_per_task or ""
        return re.sub(r"(^|:)\d+$", "", asked)

    def _gres(self) -> str | None:
        if self.gres == "none":
            return "0"
        found = re.search(r"(?:^|,)(?:gres[:/])?gpu(?::([^,]+))?(?:,|$)", self.gres or "")
        return (found[1] or "1") if found else None


def gpu_count(text: str | None) -> int:
    """From "4", "a100:4" or "a100"."""
    last = (text or "0").rpartition(":")[2]
    if not re.fullmatch(r"\d+|.*[A-Za-z].*", last, re.ASCII):
        raise Refusal(f"{text!r} is not a number of GPUs. Write it as 4 or a100:4.")
    return int(last) if last.isdecimal() else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{self.prog}: {message}")


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise option_values.BadValue(f"{text!r} is not a whole number above 0.")
    return int(text)


def parse(program: str, words: Sequence[str]) -> Request:
    parser = _Parser(program, add_help=False)
    own = {"sbatch": ("", "wait:W"), "srun": ("wait:W relative:r", "kill-on-bad-exit:K")}[program]
    switches = f"{_SWITCHES} {own[1]}".split()
    for entry in [*f"{_WITH_VALUE} {own[0]}".split(), *switches]:
        name, _, letter = entry.partition(":")
        spellings = [f"--{name}", *([f"-{letter}"] if letter else [])]
        parser.add_argument(*spellings, action="store_true" if entry in switches else "store")
    parser.add_argument("--nodes", "-N", type=lambda text: option_values.nodes(text.partition("-")[0]))
    parser.add_argument("--ntasks", "-n", type=_positive)
    parser.add_argument("--ntasks-per-node", "--tasks-per-node", type=_positive)
    parser.add_argument("--cpus-per-task", "-c", type=_positive)
    parser.add_argument("command", nargs=argparse.REMAINDER)

    # Some switches may be given a value, as in --exclusive=user and -K1, which argparse cannot express.
    names = {f"--{entry.partition(':')[0]}" for entry in switches}
    plain = [
        re.sub(r"^-K\d$", "-K", word.partition("=")[0] if word.partition("=")[0] in names else word) for word in words
    ]
    request, unknown = parser.parse_known_args(plain, Request())
    for word in unknown:
        if word.lstrip("-").partition("=")[0] in _NOT_EMULATED:
            raise NotEmulated(f"{program} {word}")
        parser.error(f"drygpu does not know the option {word!r}. Check its spelling, or leave it out for this run.")
    request.command = list(words[len(words) - len(request.command) :])
    if request.command[:1] == ["--"]:
        del request.command[0]
    if request.command[:1] in ([":"], ["hetjob"]):
        raise NotEmulated("heterogeneous SLURM jobs")
    return request


def of_job(program: str, words: Sequence[str]) -> Request:
    """The job that `sbatch` or `srun` would submit. Its `command` can be run as it is."""
    request = parse(program, words)
    if request.wrap is not None:
        request.command = ["/bin/sh", "-c", request.wrap]
    elif not request.command:
        raise Refusal(f"name what {program} is to run, as in `drygpu run sbatch job.sbatch`.")
    elif program == "sbatch":
        script, *arguments = request.command
        interpreter, directives = _read_script(script)
        if strays := parse(program, directives).command:
            raise Refusal(f"sbatch: invalid directive found in batch script: {strays[0]}")
        request = parse(program, [*directives, *words])  # the command line overrides the script
        request.job_name = request.job_name or Path(script).name
        request.command = [*interpreter, str(Path(script).absolute()), *arguments]
    return request


def _read_script(path: str) -> tuple[list[str], list[str]]:
    """Its interpreter, and its options. SLURM stops reading those at the first command."""
    try:
        first, *lines = Path(path).read_bytes().decode(errors="surrogateescape").split("\n")
    except OSError as error:
        raise Refusal(f"sbatch: unable to open file {path!r}: {error.strerror}.", NOT_FOUND) from error
    if not first.startswith("#!") or not first[2:].strip():
        raise Refusal(f"sbatch: {path!r} is no batch script. Its first line must be #! and an interpreter's path.")
    if first.endswith("\r"):
        raise Refusal(f"sbatch: {path!r} has DOS line breaks, which SLURM refuses.")
    words = []
    for line in itertools.takewhile(lambda line: line.strip()[:1] in ("", "#"), lines):
        if line.startswith("#SBATCH"):
            try:
                words += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise Refusal(f"sbatch: cannot read the line {line!r}: {error}.") from error
    return first[2:].strip().split(maxsplit=1), words
