"""Values and gradients of the OpInfo database's float32 samples, on the second GPU against the CPU.

Operators that draw random numbers, or return memory that nothing has written, are compared by shape and dtype.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conformance.suites import opinfo
from conformance.verdicts import UNKNOWN, Verdicts, count_gpus, in_workers, is_refusal, same_outcome, verdict_of

_SAMPLES = 3

scores = same_outcome("operators that agree")


def _moved(value: Any, device: str) -> Any:
    """A tensor keeps its strides and its offset."""
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    tensor = value.detach()
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.to(device, copy=True).requires_grad_(value.requires_grad)
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(value.requires_grad)


def _results(op: Any, sample: Any, device: str) -> list[Any]:
    arguments = opinfo.converted((sample.input, sample.args, sample.kwargs), lambda value: _moved(value, device))
    first, rest, options = arguments
    if op.name == "tensor_split":  # CUDA wants these indices on the CPU
        rest = sample.args
    if op.is_factory_function:
        options = {"device": device, **options}
    torch.manual_seed(0)
    results = tree_leaves(op(first, *rest, **options))
    inputs, roots = ([each for each in opinfo.tensors(tree) if each.requires_grad] for tree in (arguments, results))
    if inputs and roots:
        results += torch.autograd.grad(sum(root.to_dense().abs().sum() for root in roots), inputs, allow_unused=True)
    return results


class _Draws(TorchDispatchMode):
    """Notes whether an operator advances the generator, which the database's wrappers put back afterwards."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs or {})
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def _is_random(op: Any, sample: Any) -> bool:
    with _Draws() as draws:
        _results(op, sample, "cpu")
    return draws.seen


def _compare(op: Any, sample: Any, device: str) -> None:
    wanted = _results(op, sample, "cpu")
    got = _results(op, sample, device)
    places = {str(tensor.device) for tensor in opinfo.tensors(got)}
    assert places <= {device} or op.name in ("cpu", "to"), f"the results are on {places}"
    try:
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, check_device=False)
    except AssertionError:
        if not (op.has_nondeterministic_output or "empty" in op.name or _is_random(op, sample)):
            raise
        got, wanted = ([(each.shape, each.dtype) for each in opinfo.tensors(side)] for side in (got, wanted))
        assert got == wanted, f"{got} where the CPU gives {wanted}"


def _runs_on_cpu(op: Any, sample: Any) -> bool:
    def run() -> None:
        _results(op, sample, "cpu")

    return verdict_of(run) == "ok"


def _verdict(op: Any, samples: list[Any], device: str) -> str:
    runs_on_cpu = [each for each in samples if _runs_on_cpu(op, each)]
    verdicts = (verdict_of(functools.partial(_compare, op, sample, device)) for sample in runs_on_cpu)
    return next(filter(is_refusal, verdicts), "ok" if runs_on_cpu else UNKNOWN)


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    calls, device = {}, f"cuda:{min(count_gpus(), 2) - 1}"
    with opinfo.operators() as operators:
        for op in operators:
            if is_wanted(op.full_name) and op.supports_dtype(torch.float32, "cpu"):
                torch.manual_seed(0)
                samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
                calls[op.full_name] = functools.partial(_verdict, op, list(itertools.islice(samples, _SAMPLES)), device)
    return in_workers(calls)
