"""The options of `drygpu run`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from drygpu.gpu_models import GPU_MODELS
from drygpu.launch import option_values
from drygpu.settings import STAND_INS, Settings

_SWITCHES = {"--strict", "--help", "-h"}
_EPILOG = """\
PROGRAM is a .py file, -m and a module, or any command. Every Python process below it gets the GPUs.

examples:
  drygpu run train.py --epochs 1
  drygpu run --gpus 4 torchrun --nproc-per-node 4 train.py
  drygpu run --nodes 2 torchrun --nproc-per-node 2 train.py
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
        default=default.gpus,
        metavar="N",
        help="GPUs on each node, 0 to 64 (default: 2)",
    )
    add(
        "--nodes",
        type=option_values.nodes,
        default=1,
        metavar="N",
        help="run the command once on each of N virtual nodes",
    )
    models = f"{', '.join(GPU_MODELS)} (default: {default.gpu_model})"
    add("--gpu-model", type=option_values.gpu_model, default=default.gpu_model, metavar="NAME", help=models)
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
    add("--report", metavar="FILE", help="write the result as JSON, after a clean run too")
    add("--strict", action="store_true", help="exit with 1 if the program passes with any finding")
    add(
        "--timeout",
        type=option_values.seconds,
        metavar="S",
        help="end the run after S seconds and show each rank's stack",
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
    stand_ins = " ".join(options.stand_ins)
    return Settings(options.gpus, options.gpu_model, options.memory, nodes=options.nodes, stand_ins=stand_ins)
