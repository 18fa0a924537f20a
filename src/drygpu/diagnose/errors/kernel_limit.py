"""A tensor is too large for a CUDA kernel, or lies in memory in a way that the kernel cannot read."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.findings import Finding

_SPLIT = "Run it on pieces of the batch (`x.split(n)`), and join the results with `torch.cat`."
# By the rules of machine/rules/limits.py: what the kernel cannot do, and the fix.
_RULES = {
    "grid-size": (
        "cannot be launched for tensors of this size: a grid has at most 65,535 blocks in its second and third "
        "dimensions, and from 1 to 2**31 - 1 in its first",
        _SPLIT,
    ),
    "32-bit-index": ("counts elements in 32 bits, and these tensors have too many", _SPLIT),
    "shared-memory": ("needs more shared memory than a block has", "Shrink the image in two smaller steps."),
    "attention-alignment": (
        "loads 16 bytes at a time, and the rows of these tensors do not start on such a boundary",
        "Pass copies of the query, key and value: `x.clone(memory_format=torch.contiguous_format)`.",
    ),
    "attention-mask": (
        "cannot read this mask",
        "Give the mask the query's dtype and a column for each key, and make it `.contiguous()`.",
    ),
}


def explain(failure: Failure) -> Finding | None:
    if failure.rule not in _RULES or failure.operator is None:
        return None
    trouble, fix = _RULES[failure.rule]
    name = failure.operator.name.removeprefix("aten::")
    related = [
        located(tensor.origin, f"`{argument}`, of shape {list(tensor.shape)}, is made here")
        for argument, tensor in failure.operator.operands[:2]
    ]
    cause = None if "backward" in name else failure.crash  # `loss.backward()` did not choose the sizes
    return failure.finding("kernel-limit", f"On a GPU, `{name}` {trouble}.", cause, fix, related)
