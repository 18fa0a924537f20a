"""What both the checker and the diagnosis recognise in a program's source."""

from __future__ import annotations

import ast
import operator
import re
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
WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS")

COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

# The functions of torch that make a tensor out of no other tensor, and take `device=`.
FACTORIES_FROM_SIZES = frozenset("zeros ones empty rand randn full".split())
FACTORIES_FROM_DATA = frozenset("tensor as_tensor asarray scalar_tensor sparse_coo_tensor normal".split())
FACTORIES = FACTORIES_FROM_SIZES.union(
    FACTORIES_FROM_DATA,
    """arange bartlett_window blackman_window empty_strided eye fftfreq hamming_window hann_window kaiser_window
    linspace logspace randint randperm range rfftfreq tril_indices triu_indices""".split(),
)
# The functions and the methods that make a tensor on the device of another.
LIKE_FACTORIES = frozenset("zeros_like ones_like empty_like rand_like randn_like randint_like full_like".split())
NEW_METHODS = frozenset("new new_zeros new_ones new_empty new_full new_tensor".split())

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

# The collectives after which every rank holds the same value, and those to which all ranks pass tensors of one shape.
AGREEING_COLLECTIVES = frozenset("all_reduce broadcast all_gather all_gather_object broadcast_object_list".split())
SYMMETRIC_COLLECTIVES = frozenset("all_reduce reduce all_gather gather reduce_scatter broadcast".split())

# The position of `group` among the arguments of each collective.
TENSOR_COLLECTIVES = {
    **dict.fromkeys(
        "all_reduce broadcast all_gather all_gather_into_tensor all_to_all send recv isend irecv".split(), 2
    ),
    **dict.fromkeys("reduce gather scatter reduce_scatter reduce_scatter_tensor".split(), 3),
    "all_to_all_single": 4,
}
OBJECT_COLLECTIVES = {"all_gather_object": 2, "gather_object": 3, "broadcast_object_list": 2, "scatter_object_list": 3}
POINT_TO_POINT = ("send", "recv", "isend", "irecv")
BARRIERS = ("barrier", "monitored_barrier")
# The functions under torch.distributed that make collectives of their own to save or load a model.
CHECKPOINT_COLLECTIVES = {"checkpoint.save", "checkpoint.load", "checkpoint.async_save"} | {
    f"fsdp.FullyShardedDataParallel.{name}"
    for name in ("optim_state_dict", "full_optim_state_dict", "summon_full_params")
}
# Methods of accelerate's and Lightning's objects, which are recognised by their names alone.
FRAMEWORK_COLLECTIVES = frozenset({"wait_for_everyone", "gather_for_metrics", "barrier", "all_gather", "all_reduce"})
COLLECTIVE_WORDS = re.compile(r"reduce|gather|broadcast|sync|barrier")  # in the name of a function that may make one

# The checker has no run to confirm a guess, so it trusts fewer names than the diagnosis does with the patterns above,
# which also match a name such as `is_zero3`. None means that the rank may be global or local.
RANK_NAMES: dict[str, Literal["global", "local"] | None] = {
    "rank": None,
    **dict.fromkeys(("global_rank", "world_rank", "process_index"), "global"),
    **dict.fromkeys(("local_rank", "local_process_index"), "local"),
}
FIRST_RANK_FLAGS = re.compile(
    r"_*(is_)?((local_|global_|world_)?(main|master|primary|chief|leader)_(process|proc|rank)"
    r"|rank_?(0|zero))|is_(main|master|primary|chief|leader|global_zero|(world|local)_process_zero)"
)

# The methods that move a tensor or a module, the variables that hold a device, and the switches that choose a GPU.
MOVES = ("to", "cuda", "cpu")
DEVICE_WORK = frozenset({*MOVES, *TENSOR_COLLECTIVES, *OBJECT_COLLECTIVES, *FRAMEWORK_COLLECTIVES})
DEVICE_NAMES = re.compile(r"device|(^|_)(dev|gpu|cuda)(s|_?ids?|_?idx|_?index)?$|rank$", re.IGNORECASE)
GPU_SWITCHES = dict.fromkeys(("cuda", "use_cuda", "use_gpu", "has_cuda", "cuda_available"), True)
GPU_SWITCHES |= dict.fromkeys(("no_cuda", "use_cpu", "no_gpu"), False)
DEVICE_TYPES = ("cpu", "cuda", "mps")
GPU_TEMPLATES = ("cuda:", "cuda:%d", "cuda:%s", "cuda:%i")  # `+` or `%` puts the GPU's number into them

# Patterns for code that asks about the rank, asks about the device, may move something, or may use a GPU.
RANK_WORDS = r"rank|main(?!__)|master|zero"
DEVICE_WORDS = r"cuda|gpu|device"
MAY_MOVE = rf"{DEVICE_WORDS}|\.to\("
GPU_WORDS = (
    r"""["']cuda|\.cuda\b(?!\.(manual_seed|empty_cache|is_available))|use_(cuda|gpu)|gpus?=|nccl|\bDataParallel"""
    r"|[Aa]ccelerat|[Ll]ightning|deepspeed|device_map|import .*Trainer"
)

# The device errors that moving a tensor repairs.
REPAIRABLE_ERRORS = (
    r"same device|should be the same|[Ee]xpected .*(device|CPU|CUDA)|can't convert cuda|indices should be either on cpu"
    r"|should be a 1D CPU|are not at the same device|RNG state must be|must be on the (CPU|same)"
    r"|to be on CPU|on the CPU"
)
