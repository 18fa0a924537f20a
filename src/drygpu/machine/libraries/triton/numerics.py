"""Corrects the interpreter's arithmetic. It keeps bfloat16 and float8 as integers, and computes with their bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl  # type: ignore
from triton._C.libtriton import ir  # type: ignore
from triton.runtime import interpreter  # type: ignore

from drygpu.machine import patch
from drygpu.machine.libraries.triton import libdevice

Handle = interpreter.TensorHandle  # a NumPy array, `data`, with its Triton `dtype`

_KEPT_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _is_bits(dtype: Any) -> bool:
    return bool(dtype.scalar.name == "bf16" or dtype.scalar.name.startswith("fp8"))


def _numbers(handle: Any) -> Any:
    if not _is_bits(handle.dtype):
        return handle.data
    bits = torch.from_numpy(np.array(handle.data).view(f"int{handle.dtype.scalar.primitive_bitwidth}"))
    return bits.view(_KEPT_AS_BITS[handle.dtype.scalar.name]).float().numpy()


def _stored(numbers: Any, dtype: Any) -> Any:
    """A handle with the nearest values that `dtype` has."""
    dtype = dtype.scalar
    storage = interpreter._get_np_dtype(dtype)
    if not _is_bits(dtype):
        return Handle(np.asarray(numbers).astype(storage, copy=False), dtype)
    narrow, values = _KEPT_AS_BITS[dtype.name], torch.from_numpy(np.array(numbers, dtype=np.float32))
    if dtype.is_fp8():  # the GPU's conversion saturates
        values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return Handle(values.to(narrow).view(torch.int8 if dtype.is_fp8() else torch.int16).numpy().view(storage), dtype)


def scalar(number: Any, dtype: Any) -> Any:
    return tl.tensor(_stored(np.array([number]), dtype), dtype)


def _elementwise(function: Callable[..., Any], dtype: Any, *operands: Any) -> Any:
    result = function(*map(_numbers, operands))
    return _stored(result, tl.int1 if result.dtype == bool else dtype)


def _cast(builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
    exact = _numbers(source)
    result = _stored(exact, dtype)
    if rounding == ir.ROUNDING_MODE.RTZ:  # a float's bits less one are the next value towards zero
        bits = result.data.view(f"uint{dtype.scalar.primitive_bitwidth}")
        result.data = (bits - (np.abs(_numbers(result)) > np.abs(exact))).view(result.data.dtype)
    return result


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    start = _numbers(total)
    wide = np.promote_types(start.dtype, np.float32) if total.dtype.scalar.is_floating() else start.dtype
    return _stored(np.matmul(_numbers(a).astype(wide), _numbers(b).astype(wide)) + start, total.dtype)


def _fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    def rounded_once(a: Any, b: Any, c: Any) -> Any:
        return (a.astype(np.float64) if a.dtype.kind == "f" else a) * b + c

    return _elementwise(rounded_once, z.dtype, x, y, z)


def _histogram(builder: Any, values: Any, bins: int, mask: Any) -> Any:
    """The interpreter counts a value equal to `bins` in the last bin, and a GPU drops it."""
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return _stored(np.bincount(values.data[counted], minlength=bins), tl.int32)


def _external(builder: Any, library: str, path: str, symbol: str, operands: list[Any], dtype: Any, pure: bool) -> Any:
    return _stored(libdevice.compute(symbol, [operand.data for operand in operands]), dtype)


def _with_narrow_atomics(atomic: Callable[..., Any]) -> Callable[..., Any]:
    def update(builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if operation != ir.ATOMIC_OP.FADD or not _is_bits(values.dtype):
            return atomic(builder, operation, pointers, values, mask, *order)
        old = np.zeros_like(values.data)
        for index in map(tuple, np.argwhere(mask.data)):  # one at a time, because addresses may repeat
            pointer, value = (Handle(np.array([each.data[index]]), each.dtype) for each in (pointers, values))
            before = builder.create_load(pointer, None, None, False)
            builder.create_store(pointer, builder.create_fadd(before, value), None, None)
            old[index] = before.data[0]
        return Handle(old, values.dtype)

    return update


def _with_narrow_padding(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_block(builder: Any, descriptor: Any, indices: Any, *args: Any, **options: Any) -> Any:
        block = load(builder, descriptor, indices, *args, **options)
        if descriptor.padding == ir.PADDING_OPTION.PAD_NAN:
            inside = descriptor.materialize_pointers(indices)[1]
            block.data = np.where(inside, block.data, _stored([np.nan], block.dtype).data)
        return block

    return load_block


def _in_float32(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """For the reductions and scans that the interpreter hands to NumPy whole."""

    def reduce_numbers(operation: Any, block: Any, *args: Any, **options: Any) -> Any:
        if not _is_bits(block.dtype):
            return reduce(operation, block, *args, **options)

        def converted(tensor: Any, dtype: Any) -> Any:
            return interpreter.interpreter_semantic.cast(tensor, dtype) if tensor.dtype.is_floating() else tensor

        result = reduce(operation, converted(block, tl.float32), *args, **options)
        if isinstance(result, tl.tensor):
            return converted(result, block.dtype)
        return type(result)(converted(part, block.dtype) for part in result)

    return reduce_numbers


def install() -> None:
    builder = interpreter.InterpreterBuilder
    patch.replace(
        builder,
        unary_op=lambda self, x, function: _elementwise(function, x.dtype, x),
        binary_op=lambda self, x, y, function: _elementwise(function, x.dtype, x, y),
        ternary_op=lambda self, x, y, z, function: _elementwise(function, z.dtype, x, y, z),
        create_rsqrt=lambda self, x: _elementwise(lambda numbers: 1 / np.sqrt(numbers), x.dtype, x),
        cast_impl=_cast,
        create_fp_to_fp=_cast,
        create_dot=_dot,
        create_fma=_fma,
        create_histogram=_histogram,
        create_extern_elementwise=_external,
    )
    patch.add(builder, get_bf16=lambda self, value: _stored([value], tl.bfloat16))
    patch.wrap(builder, "create_atomic_rmw", _with_narrow_atomics)
    patch.wrap(builder, "create_descriptor_load", _with_narrow_padding)
    for name in ("sum", "min_max"):
        patch.wrap(interpreter.ReduceOps, name, _in_float32)
    for name in ("cumsum", "cumprod"):
        patch.wrap(interpreter.ScanOps, name, _in_float32)
    # Outside Triton's debug mode, the check for integer overflow is computed and then thrown away.
    patch.wrap(
        interpreter.interpreter_builder, "options", lambda old: dataclasses.replace(old, sanitize_overflow=False)
    )
