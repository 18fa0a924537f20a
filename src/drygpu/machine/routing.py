"""Puts the core's kernel, with its rule, in the place of every CUDA kernel."""

from __future__ import annotations

import ctypes

import torch

from drygpu.machine import core, kernels
from drygpu.machine.rules import arguments, determinism, devices, dtypes, judge, schema, temporaries, waits
from drygpu.machine.rules.call import family
from drygpu.machine.rules.rule import EVERY_DTYPE, Rule, mask, names

LAYOUTS = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")

# Composite operators that would choose a GPU library or kernel by the device, past the dispatcher.
_WHOLE = """convolution _convolution convolution_backward ldexp.Tensor ldexp.out mode.values
    _nested_tensor_from_tensor_list""".split()

# Their CPU kernels change only a tensor's shape or storage, or call other operators.
_DIRECT = frozenset("view_as_real view_as_complex unfold set is_set_to _nested_view_from_buffer".split())

# For sparse and nested tensors, these and the `*_like` factories only pass the work on to dense members.
_DIRECT_FOR_LAYOUTS = ("_to_copy", "copy", "copy_sparse_to_sparse", "native_dropout")

_CPU_RESULTS = {
    "_scaled_dot_product_efficient_attention": (2, 3),
    "_nested_tensor_size": (0,),
    "_nested_tensor_strides": (0,),
    "_nested_tensor_storage_offsets": (0,),
}


def _bits(positions: tuple[int, ...]) -> int:
    return sum(1 << position for position in positions)


def _rule(name: str, entry: schema.Entry, layout: str) -> Rule:
    group = family(name)
    rule = Rule(cpu_results=_bits(_CPU_RESULTS.get(group, ())), synchronizes=waits.may_wait(name))
    if group in devices.CPU_SCALARS and not entry.checked:
        rule.cpu_scalars = names(devices.CPU_SCALARS[group])
    if group in devices.CPU_ARGUMENTS:
        rule.cpu_arguments = names(devices.CPU_ARGUMENTS[group])
    rule.same_dtype = group in dtypes.SAME_DTYPE
    if layout:
        rule.direct = group.endswith("_like") or group in _DIRECT_FOR_LAYOUTS
        rule.widened_dtypes = mask(dtypes.WIDENED_SPARSE.get(group, ()))
        return rule
    rule.direct = group in _DIRECT
    rule.foreach = group.startswith("_foreach_")
    rule.resizes = group == "resize"
    rule.blas = group in dtypes.MATRIX_PRODUCTS
    rule.temporaries = temporaries.are_known(name)
    rule.nondeterministic = group in determinism.JUDGED
    rule.judged_dtypes = EVERY_DTYPE if arguments.is_checked(name) else mask(dtypes.judged(group))
    rule.substituted_dtypes = kernels.dtype_mask(name)
    rule.widened_dtypes = mask(dtypes.WIDENED.get(group, ())) & ~rule.substituted_dtypes
    rule.wide_results = _bits(dtypes.WIDE_RESULTS.get(group, ()))
    return rule


def route(op: str, layout: str, rule: Rule) -> None:
    core.native.route(op.encode(), layout.encode(), ctypes.addressof(rule))


def install() -> None:
    for name, entry in schema.table().items():
        if name in _WHOLE:
            route(f"aten::{name}", "", _rule(name, entry, ""))
            continue
        for layout in LAYOUTS if "CUDA" in entry.backends else ():
            if not entry.has(f"{layout}CUDA"):
                continue
            runs = (
                entry.has(f"{layout}CPU") or "Composite" in entry.backends or (not layout and kernels.dtype_mask(name))
            )
            if runs and layout != "Quantized":
                route(f"aten::{name}", layout, _rule(name, entry, layout))
            else:
                route(f"aten::{name}", layout, Rule(missing=True))
    _cover_overrides()
    core.native.install_native_kernels()
    judge.install()


def _cover_overrides() -> None:
    """torch's own Triton overrides of operators that the table gives no CUDA kernel."""
    for op in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        entry = schema.table().get(op.removeprefix("aten::"))
        if entry and not entry.has("CUDA") and op.removeprefix("aten::") not in _WHOLE:
            route(op, "", Rule(direct=True))
