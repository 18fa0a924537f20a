"""Which of its tensors a kernel writes, read from Triton's IR. Under --shapes-only the kernel may not run."""

from __future__ import annotations

from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import Param, ttir_to_functions

# Each of these writes through its first operand.
_STORES = frozenset("tt.store tt.atomic_rmw tt.atomic_cas tt.descriptor_store tt.descriptor_reduce".split())
# These make a pointer from their first operand. The others are offsets and sizes.
_MOVES = frozenset("tt.addptr tt.advance tt.make_tensor_ptr tt.make_tensor_descriptor".split())


def of(module: Any) -> list[bool] | None:
    """For each pointer among the kernel's arguments, whether it is written. None if torch cannot read the IR."""
    try:
        functions = ttir_to_functions(module)
    except RuntimeError:
        return None
    entry = module.get_entry_func_name()
    written = _written_parameters(functions, entry)
    kinds = enumerate(module.get_function_signature(module.get_function(entry)))
    return [position in written for position, kind in kinds if kind.startswith(("*", "tensordesc"))]


def _written_parameters(functions: dict[str, Any], name: str) -> set[int]:
    makers, waiting, seen = functions[name], [], set()
    for op in (op for ops in makers.values() for op in ops):
        if op.name in _STORES:
            waiting.append(op.args[0])
        elif op.name == "tt.call":
            waiting += [op.args[position] for position in _written_parameters(functions, op.fn_call_name)]
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            for op in makers.get(value, ()):
                waiting += [] if op.name == "tt.load" else op.args[:1] if op.name in _MOVES else op.args
    return {value.idx for value in seen if isinstance(value, Param)}
