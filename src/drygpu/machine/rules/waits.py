"""Operators that make the host wait for the stream, because it needs a value or a size from the GPU."""

from __future__ import annotations

from drygpu.machine.rules.call import Call, family
from drygpu.machine.rules.dtypes import MASKS

_ALWAYS = """_local_scalar_dense equal nonzero masked_select _unique _unique2 unique_dim unique_consecutive
    unique_dim_consecutive bincount""".split()
_READS_VALUE = ("masked_fill_.Tensor", "index_fill_.int_Tensor")
_SOMETIMES = ("index", "_index_put_impl", "repeat_interleave")


def may_wait(name: str) -> bool:
    return family(name) in (*_ALWAYS, *_SOMETIMES) or name in _READS_VALUE


def does_wait(call: Call) -> bool:
    if call.name in _READS_VALUE:
        return call["value"].is_cuda
    if call.family == "repeat_interleave":
        return call["output_size"] is None
    if call.family in _ALWAYS:
        return True
    indices = [operand.tensor for operand in call.operands if operand.name == "indices"]
    masks = [index for index in indices if index.dtype in MASKS]
    from_host = any(index.is_cpu for index in indices)
    values = call["values"]
    if values is not None and values.is_cpu:
        becomes_masked_fill = len(masks) == len(indices) == 1 and not call["accumulate"]
        return from_host or not becomes_masked_fill
    return from_host or bool(masks)
