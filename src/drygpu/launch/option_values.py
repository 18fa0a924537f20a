"""Checks of the values that shape a run, shared by the command line, pytest and `enable`."""

from __future__ import annotations

import argparse
import math
import re

from drygpu.gpu_models import GPU_MODELS
from drygpu.settings import MAX_GPUS, STAND_INS

MAX_NODES = 64  # each node takes at least one process of this machine
MAX_MIRRORED_NODES = 16384  # under --shapes-only, where only a few nodes run
_MOST_LIVE_RANKS = 256  # each is a process with torch in it
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(i?B|i)?|B)?", re.IGNORECASE | re.ASCII)


class BadValue(argparse.ArgumentTypeError, ValueError):
    """argparse shows its text, and callers of `enable` can catch it as a ValueError."""


def gpus(value: object) -> int:
    return _whole_number(value, 0, MAX_GPUS, "GPUs")


def nodes(value: object) -> int:
    return _whole_number(value, 1, MAX_MIRRORED_NODES, "nodes")


def gpu_model(value: object) -> str:
    if str(value).upper() not in GPU_MODELS:
        raise BadValue(f"{value!r} is not a known GPU model. Choose from {', '.join(GPU_MODELS)}.")
    return str(value).upper()


def stand_in(value: object) -> str:
    if (name := str(value).replace("-", "_")) not in STAND_INS:
        raise BadValue(f"drygpu has no stand-in for {value!r}. Choose from {', '.join(STAND_INS)}.")
    return name


def memory(value: object) -> int:
    if not 1 << 20 <= (size := _bytes(value)) < 1 << 60:
        raise BadValue(f"{value!r} is not a GPU's memory. Give 1MiB or more with its unit, such as 512MiB or 16GiB.")
    return int(size)


def hollow_above(value: object) -> int:
    """At least 16 bytes, so that a single number keeps its value: optimizers count their steps in such tensors."""
    if not 16 <= (size := _bytes(value)) <= 64 << 20:
        raise BadValue(f"{value!r} is not a size from 16B to 64MiB.")
    return int(size)


def _bytes(value: object) -> float:
    """GB is a power of 1000; GiB and a bare G are powers of 1024. Text that is not a size gives 0."""
    if not (match := _SIZE.fullmatch(str(value).strip())):
        return 0
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.upper() == "B" else 1024
    return float(float(number) * base ** " KMGT".index(prefix.upper() or " "))


def live_ranks(value: object) -> tuple[int, ...]:
    ranks: set[int] = set()
    for part in str(value).split(","):
        match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", part.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise BadValue(f"{value!r} is not a list of ranks. Give one such as 0,1,63 or 0-3,8.")
        ranks.update(span[: _MOST_LIVE_RANKS + 1])
    if 0 not in ranks:
        raise BadValue(f"{value!r} lacks rank 0, which always runs, because the others meet at its address.")
    if len(ranks) > _MOST_LIVE_RANKS:
        raise BadValue(f"{value!r} names more than {_MOST_LIVE_RANKS} ranks, and each is a process.")
    return tuple(sorted(ranks))


def seconds(value: object) -> float:
    text, units = str(value), {"s": 1, "m": 60, "h": 3600}
    try:
        number = float(text[:-1]) * units[text[-1]] if text[-1:] in units else float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise BadValue(f"{value!r} is not a time limit. Give a number of seconds above 0, or a time such as 10m or 2h.")
    return number


def batches(value: object) -> int:
    return _whole_number(value, 1, 999_999_999, "batches")


def steps(value: object) -> int:
    return _whole_number(value, 1, 999_999_999, "steps")


def _whole_number(value: object, least: int, most: int, things: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", str(value)) and least <= int(str(value)) <= most):
        raise BadValue(f"{value!r} is not a number of {things}. Give a whole number from {least} to {most}.")
    return int(str(value))
