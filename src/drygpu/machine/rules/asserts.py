"""Bad values, which the CPU refuses with an ordinary error and CUDA with an assert inside the kernel."""

from __future__ import annotations

import re

from drygpu.machine.rules.call import Call, family

_INDEX = r"index -?\d+ is out of bounds|index out of range|INDICES element is out of DATA bounds"
_INDEXING = """index _index_put_impl index_select index_add index_copy index_fill index_reduce gather scatter
    scatter_add scatter_reduce""".split()

# What the CPU's message says when the fault is in the values, by operator.
_VALUE_CHECKS = {
    **dict.fromkeys(_INDEXING, _INDEX + r"|Index is out of|out of bounds for dimension \d+ with size"),
    **dict.fromkeys(("take", "put"), r"out of range: tried to access index"),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), r"Target -?\d+ is out of bounds"),
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"), r"out of bounds|Expected idx >= 0|not in the valid range"
    ),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), r"Found an invalid max index"),
    "embedding_renorm": r"out of range|out of bounds",
    "multi_margin_loss": r"target out of range",
    "binary_cross_entropy": r"all elements of \w+ should be between 0 and 1",
    "multinomial": r"probability tensor contains|invalid multinomial distribution",
    "bernoulli": r"Expected p_in >= 0",
    "poisson": r"invalid Poisson rate",
    "masked_scatter": r"Number of elements of source < number of ones in mask",
    "repeat_interleave": r"allocated size does not match required size|Invalid input! In `repeat_interleave`",
    "_assert_async": r"^(?!Boolean value of Tensor)",
}


def is_device_assert(call: Call, message: str) -> bool:
    # CUDA refuses an index into an empty dimension before the launch, with an ordinary error.
    return is_about_values(call.op, message) and not message.endswith("with size 0")


def is_about_indices(op: str) -> bool:
    return family(op) in _INDEXING or family(op).startswith(("nll_loss", "_embedding_bag"))


def is_about_values(op: str, message: str) -> bool:
    pattern = _VALUE_CHECKS.get(family(op))
    return bool(pattern and re.search(pattern, message))
