"""The options of `drygpu run`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from drygpu.gpu_models import GPU_MODELS
from drygpu.launch import option_values, program
from drygpu.launch.slurm.request import Request
from drygpu.protocol.status import Refusal
from drygpu.settings import MAX_GPUS, STAND_INS, Settings

_SWITCHES = {"--strict", "--keep-going", "--shapes-only", "--help", "-h"}
_EPILOG = """\
PROGRAM is a .py file, -m and a module, or any command. Every Python process below it gets the GPUs.

examples:
  drygpu run train.py --epochs 1
  drygpu run --gpus 4 torchrun --nproc-per-node 4 train.py
  drygpu run --nodes 2 torchrun --nproc-per-node 2 train.py
  drygpu run --batches 2 --keep-going train.py
  drygpu run --shapes-only --nodes 8 --gpus 8 --gpu-model H100 torchrun --nproc-per-node 8 train.py
  drygpu run sbatch job.sbatch
  drygpu run --gpu-model T4 --memory 2GiB -m package.train
  drygpu run --strict --timeout 600 --report report.json bash train.sh

exit status: the program's own, or
  1    the program exited with 0, but one of its processes or threads failed, or --strict has a finding
  124  drygpu ended a hang, or the run reached --timeout
  125  drygpu could not check the program, or not all of it
  126  the command cannot run
  127  the command does not exist"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drygpu run [OPTIONS] [--] PROGRAM [ARGS...]"
    parser.epilog = _EPILOG
    add, default = parser.add_argument, Settings()
    add(
        "--gpus",
        type=option_values.gpus,
        metavar="N",
        help="GPUs on each node, 0 to 64 (default: 2)",
    )
    add(
        "--nodes",
        type=option_values.nodes,
        metavar="N",
        help="run the command once on each of N virtual nodes",
    )
    models = f"{', '.join(GPU_MODELS)} (default: {default.gpu_model})"
    add("--gpu-model", type=option_values.gpu_model, metavar="NAME", help=models)
    add("--memory", type=option_values.memory, metavar="SIZE", help="of each GPU, such as 16GiB (default: the model's)")
    add(
        "--with",
        dest="stand_ins",
        type=option_values.stand_in,
        action="append",
        default=[],
        metavar="NAME",
        help=f"let libraries find the stand-in for a package, as if it were installed: {', '.join(STAND_INS)}",
    )
    add("--shapes-only", action="store_true", help="run the job at its real size: large tensors get no values")
    add(
        "--live-ranks",
        type=option_values.live_ranks,
        metavar="LIST",
        help="with --shapes-only, the ranks that run, such as 0-3,63 (default: the first two and the last)",
    )
    add(
        "--hollow-above",
        type=option_values.hollow_above,
        metavar="SIZE",
        help="with --shapes-only, the largest floating tensor that has values (default: 256KiB)",
    )
    add("--batches", type=option_values.batches, metavar="N", help="end every pass over a DataLoader after N batches")
    add("--steps", type=option_values.steps, metavar="N", help="end the run after N optimizer steps")
    add("--keep-going", action="store_true", help="repair a device error and go on, to list all such bugs in one run")
    add("--report", metavar="FILE", help="write the result as JSON, after a clean run too")
    add("--html", metavar="FILE", help="write the result as one page, with memory over time")
    add("--strict", action="store_true", help="exit with 1 if the program passes with any finding")
    add(
        "--timeout",
        type=option_values.seconds,
        metavar="TIME",
        help="end the run after this time, such as 600, 10m or 2h, and show each rank's stack",
    )


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """Options end where the program begins. What follows is the program's, untouched, even `--gpus` or `--`."""
    end = 0
    while end < len(arguments) and (word := arguments[end]).startswith("-") and word != "--" and word[:2] != "-m":
        end += 1 if word in _SWITCHES or "=" in word else 2
    options = parser.parse_args(arguments[:end])
    rest = list(arguments[end:])
    options.program = rest[1:] if rest[:1] == ["--"] else rest
    return options


def settings(options: argparse.Namespace) -> Settings:
    default, job = Settings(), program.slurm_job(options.program)
    gpus, nodes, model = options.gpus, options.nodes, options.gpu_model
    if job is not None:
        gpus, nodes = _agreed("gpus", gpus, _gpus_of(job)), _agreed("nodes", nodes, len(job.tasks_by_node()))
        model = model or _model_of(job)
    if not options.shapes_only:
        if options.live_ranks or options.hollow_above:
            raise Refusal(f"{'--live-ranks' if options.live_ranks else '--hollow-above'} needs --shapes-only.")
        if (nodes or 0) > option_values.MAX_NODES:
            raise Refusal(f"more than {option_values.MAX_NODES} nodes need --shapes-only, which runs only a few.")
    return Settings(
        gpus=default.gpus if gpus is None else gpus,
        gpu_model=model or default.gpu_model,
        memory=options.memory,
        nodes=nodes or default.nodes,
        stand_ins=" ".join(options.stand_ins),
        is_slurm_job=job is not None,
        batches=options.batches,
        steps=options.steps,
        keep_going=options.keep_going,
        shapes_only=options.shapes_only,
        hollow_above=options.hollow_above or default.hollow_above,
        live_ranks=options.live_ranks or (),
    )


def _agreed(option: str, given: int | None, of_job: int | None) -> int | None:
    if None not in (given, of_job) and given != of_job:
        advice = "To change the job's size, put SLURM's own options after `sbatch`."
        raise Refusal(f"--{option} is {given}, but the SLURM job asks for {of_job}. {advice}")
    return given if of_job is None else of_job


def _gpus_of(job: Request) -> int | None:
    gpus = job.gpus_on_node()
    if (gpus or 0) > MAX_GPUS or job.node_count() > option_values.MAX_MIRRORED_NODES:
        raise Refusal(
            f"the SLURM job needs more than {option_values.MAX_MIRRORED_NODES} nodes of {MAX_GPUS} GPUs. Ask for fewer."
        )
    return gpus


def _model_of(job: Request) -> str | None:
    """Clusters name a type as they like, such as a100, a100_80gb or nvidia_h100_80gb_hbm3."""
    words = set(re.split(r"[^A-Z0-9]", job.gpu_type().upper()))
    return max((name for name in GPU_MODELS if words.issuperset(name.split("-"))), key=len, default=None)
