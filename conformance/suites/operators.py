"""Every operator of the OpInfo database with one argument on another device, and with other dtypes.

A call is named "operator sample|variant". In the variant "1@cpu", tensor 1 is on the CPU and the others on cuda:0.
The oracle cannot judge, and so leaves out:
  1. a refusal for want of a compiler or a newer GPU;
  2. a verdict that may rest on values: a refusal, or one on a stray tensor, that follows a read from a kernel, and the
     acceptance of values that the CPU refuses, on which a kernel may assert;
  3. the whole sample, when its plain variant is left out.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from conformance.suites import opinfo
from conformance.verdicts import (
    CRASH,
    ON_ORACLE,
    UNKNOWN,
    Score,
    Verdicts,
    count_gpus,
    in_workers,
    is_refusal,
    outcome,
    verdict_of,
)

_SAMPLES = 4  # of each operator's first 30, those with the most tensors first
_PLAIN = "cuda:0"
_DTYPES = ("float16", "bfloat16", "int64", "bool")
_BAD_VALUES = re.compile(
    r"between 0 and 1|out of (bounds|range)|invalid multinomial|singular|positive-definite|fully masked out"
)
_STUB_LIMITS = re.compile(r"Jiterator|libcuda|compute capability")


class _Variant(NamedTuple):
    device: str
    dtype: torch.dtype
    stray: int | None = None  # the position of the one tensor that is on `stray_device`
    stray_device: str = ""


def scores(name: str, wanted: str, got: str) -> Iterator[Score]:
    call, _, variant = name.partition("|")
    sample, both_refuse = f"sample {call.rpartition(' ')[2]}", is_refusal(wanted) and is_refusal(got)
    yield f"{sample}, {'dtype' if variant in _DTYPES else 'placement'}", both_refuse or wanted == got
    if both_refuse:
        yield f"{sample}, exception class", outcome(wanted) == outcome(got)


def _samples(op: Any) -> tuple[list[Any], torch.dtype]:
    dtype = next((each for each in (torch.float32, torch.int64, torch.complex64) if each in op.dtypes), torch.float32)
    torch.manual_seed(0)
    samples = [(each.input, each.args, each.kwargs) for each in itertools.islice(op.sample_inputs("cpu", dtype), 30)]
    samples.sort(key=lambda each: (-len(found := opinfo.tensors(each)), -sum(tensor.numel() > 1 for tensor in found)))
    return samples[:_SAMPLES], dtype


def _variants(sample: Any, dtype: torch.dtype) -> dict[str, _Variant]:
    variants = {device: _Variant(device, dtype) for device in (_PLAIN, "cuda:1")}
    if (count := len(opinfo.tensors(sample))) > 1:  # a lone tensor cannot be a stray
        for device, index in itertools.product(("cpu", "cuda:1"), range(count)):
            variants[f"{index}@{device}"] = _Variant(_PLAIN, dtype, index, device)
    return variants | {name: _Variant(_PLAIN, getattr(torch, name)) for name in _DTYPES}


def _counter(name: str) -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"oracle_{name}") if ON_ORACLE else ctypes.c_long()


def _run(op: Any, sample: Any, base: torch.dtype, variant: _Variant) -> str:
    """The devices and dtypes of the results."""
    position = itertools.count()

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().to(variant.dtype if leaf.dtype == base else leaf.dtype, copy=True)
            return leaf.to(variant.stray_device if next(position) == variant.stray else variant.device)
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return variant.device
        return variant.dtype if leaf is base else leaf

    first, args, kwargs = opinfo.converted(sample, move)
    _counter("launches").value = _counter("blind_reads").value = 0
    results = opinfo.tensors(op(first, *args, **kwargs))
    described = (f"{tensor.device} {str(tensor.dtype).removeprefix('torch.')}" for tensor in results)
    return ", ".join(result for result, _ in itertools.groupby(described))


def _verdict(op: Any, sample: Any, base: torch.dtype, variant: _Variant) -> str:
    torch.manual_seed(0)
    verdict = verdict_of(lambda: _run(op, sample, base, variant))
    if not ON_ORACLE:
        return verdict
    blind = _counter("blind_reads").value and (is_refusal(verdict) or variant.stray is not None)
    if blind or _STUB_LIMITS.search(verdict):
        return UNKNOWN
    if variant.dtype != base and not is_refusal(verdict):
        on_cpu = verdict_of(lambda: _run(op, sample, base, variant._replace(device="cpu")))
        return UNKNOWN if _BAD_VALUES.search(on_cpu) else verdict
    return verdict


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    if count_gpus() < 2:
        sys.exit("The operators need two GPUs.")
    if ON_ORACLE:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # every result then holds zeros
    calls = {}
    with opinfo.operators() as operators:
        for op in operators:
            samples, base = _samples(op)
            for number, sample in enumerate(samples):
                for label, variant in _variants(sample, base).items():
                    if is_wanted(name := f"{op.full_name} {number}|{label}"):
                        calls[name] = functools.partial(_verdict, op, sample, base, variant)
    verdicts = in_workers(calls)
    for name in verdicts if ON_ORACLE else ():
        if verdicts.get(f"{name.partition('|')[0]}|{_PLAIN}") in (UNKNOWN, CRASH):
            verdicts[name] = UNKNOWN
    return verdicts
