"""Makes a traced graph safe to run with the CPU's kernels, whose results may have other strides than were traced."""

from __future__ import annotations

import operator
from typing import Any

import torch

aten = torch.ops.aten


def with_strides(tensor: torch.Tensor | None, strides: tuple[int, ...]) -> torch.Tensor | None:
    if tensor is None or tensor.dim() != len(strides):
        return tensor  # a side output, which only the operator's own backward reads
    if all(size < 2 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _traced_strides(node: Any) -> tuple[int, ...] | None:
    """Those of a new dense GPU tensor, if they are plain numbers."""
    source = node.args[0] if node.target is operator.getitem else node
    op, value = getattr(source, "target", None), node.meta.get("val")
    if not isinstance(op, torch._ops.OpOverload) or op.is_view or op._schema.is_mutable or op.namespace != "aten":
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda or value.layout != torch.strided or value.dim() < 2:
        return None
    if not all(isinstance(number, int) and number > 0 for number in (*value.shape, *value.stride())):
        return None
    return value.stride() if torch._debug_has_internal_overlap(value) == 0 else None  # 0: dense, with no overlap


def conform(module: Any) -> Any:
    """Give results their traced strides. For symbolic sizes, views may copy, as Inductor's do."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.users and (strides := _traced_strides(node)):
            with graph.inserting_after(node):
                conformed = graph.call_function(with_strides, (node, strides))
            node.replace_all_uses_with(conformed, delete_user_cb=lambda user, own=conformed: user is not own)
    module.recompile()
    return module
