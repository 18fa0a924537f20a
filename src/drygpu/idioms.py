"""What both the checker and the diagnosis recognise in a program's source."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any, Literal

# The environment variables in which launchers tell a process its rank.
RANK_VARIABLES: dict[object, Literal["global", "local"]] = {
    "RANK": "global",
    "SLURM_PROCID": "global",
    "OMPI_COMM_WORLD_RANK": "global",
    "PMI_RANK": "global",
    "LOCAL_RANK": "local",
    "SLURM_LOCALID": "local",
    "OMPI_COMM_WORLD_LOCAL_RANK": "local",
}

COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
