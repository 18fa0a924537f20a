"""The nodes' names. They are loopback addresses, so a script can use them as MASTER_ADDR."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

_PREFIX = "127.0.0."


def name(node: int) -> str:
    return f"{_PREFIX}{node + 1}"


def listed(nodes: Sequence[int]) -> str:
    """SLURM's short form, such as 127.0.0.[1-3,5]."""
    if len(nodes) == 1:
        return name(nodes[0])
    runs = [[node + 1 for _, node in run] for _, run in itertools.groupby(enumerate(nodes), lambda at: at[1] - at[0])]
    return f"{_PREFIX}[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]"


def expanded(hostlist: str) -> list[str]:
    """Each name in a list such as gpu[08-10,12],login1."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", hostlist):
        parts = [_numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", entry))]
        names += map("".join, itertools.product(*parts))
    return names


def _numbers(ranges: str) -> list[str]:
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [str(number).zfill(len(low)) for low, high in bounds for number in range(int(low), int(high or low) + 1)]
