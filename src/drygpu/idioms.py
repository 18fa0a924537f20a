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

# The functions of torch that make a tensor out of no other tensor, and take `device=`.
FACTORIES = frozenset(
    """arange as_tensor asarray bartlett_window blackman_window empty empty_strided eye fftfreq full hamming_window
    hann_window kaiser_window linspace logspace normal ones rand randint randn randperm range rfftfreq scalar_tensor
    sparse_coo_tensor tensor tril_indices triu_indices zeros""".split()
)

# Whole names, in any case, of a variable or function that gives the global rank, and of one that gives another
# rank or says whether this process is the first.
GLOBAL_RANK_NAMES = r"_?(get_)?(global_|world_|my_|ddp_|dist_)?rank(_id)?|process_index|slurm_procid"
OTHER_RANK_NAMES = (
    r"_?(get_)?(node_)?(local|node|group|dp|tp|pp)_(rank|process_index)|slurm_localid"
    r"|_?is_(local_|world_|global_)?(main|master|primary|chief|leader|zero|rank_?(0|zero)|process_zero)\w*"
    r"|(main|master)_process"
)

# Libraries' decorators that run a function on one rank only.
ON_ONE_RANK = frozenset({"rank_zero_only", "master_only", "on_main_process", "on_local_main_process"})

# The collectives after which every rank holds the same value, and those whose ranks all pass like tensors.
AGREEING_COLLECTIVES = frozenset("all_reduce broadcast all_gather all_gather_object broadcast_object_list".split())
SYMMETRIC_COLLECTIVES = frozenset("all_reduce reduce all_gather gather reduce_scatter broadcast".split())
