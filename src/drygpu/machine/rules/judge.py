"""Judges the calls that the core's quick check cannot pass, and the calls whose CPU kernel has failed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from drygpu.machine import core, unsupported
from drygpu.machine.rules import arguments, asserts, determinism, devices, dtypes, limits, waits
from drygpu.machine.rules.call import Call, Refusal, refusal
from drygpu.protocol import records

# Other packages' operators that were built for the CPU alone, and stand for their CUDA build.
cpu_only: set[str] = set()

_CHECKS = {
    "device": devices.check,
    "argument": arguments.check,
    "dtype": dtypes.check,
    "determinism": determinism.check,
}
_refused = threading.local()  # the rule of the refusal that the core is throwing, until it reports the failure


def _judge(op: str, values: Sequence[Any]) -> Refusal | int | None:
    """A refusal, or the GPU that runs the call, or None for the first GPU among its arguments."""
    call = Call(op, values)
    if call["generator"] is not None and all(operand.tensor.is_cpu for operand in call.operands) and call.operands:
        return refusal("Expected a 'cpu' device type for generator but found 'cuda'")
    for rule, check in _CHECKS.items():
        if wrong := check(call):
            _refused.rule = rule
            return wrong
    try:
        limits.check(call)
    except RuntimeError as error:
        _announce(call, str(error), getattr(error, "drygpu_rule", None))
        raise
    if op in cpu_only:
        records.write_note(f"{op} has no CUDA kernel in this build of its package. It ran as if it had one.")
    if isinstance(call["device"], torch.device):
        if call["device"].type != "cuda":
            unsupported.refuse(f"{op} from a GPU to {call['device']}")
        return torch.cuda._utils._get_device_index(call["device"], optional=True)
    written = (operand.tensor for operand in call.operands if operand.written and operand.tensor.is_cuda)
    return next((tensor.get_device() for tensor in written), None)


def _failure(op: str, values: Sequence[Any], message: str) -> Refusal | bool | None:
    """True for a device-side assert, or CUDA's wording of the error, or None to let it pass as it is."""
    call, rule = Call(op, values), vars(_refused).pop("rule", None)
    arguments.refuse_if_cuda_differs(call, message)
    on_gpu = any(operand.tensor.is_cuda for operand in call.operands[:1])
    device_assert = on_gpu and asserts.is_device_assert(call, message)
    reworded = dtypes.reword(call, message)
    _announce(call, reworded.message if reworded else message, "device-assert" if device_assert else rule)
    return device_assert or reworded


def _announce(call: Call, message: str, rule: str | None) -> None:
    announce(core.OperatorError(call.op, message, [(each.name, each.tensor) for each in call.operands], rule))


def announce(error: core.OperatorError) -> None:
    """Show the observers an error and its tensors, before it reaches the program."""
    for listener in core.error_listeners:
        with records.guard(f"describing an error of {error.op}"), torch.no_grad():
            listener(error)


def _guarded(rules: Callable[..., Any], fallback: object = None) -> Callable[..., Any]:
    """If the rules themselves fail, the call goes on unjudged and the run is "not fully checked"."""

    def answer(op: str, *given: Any) -> Any:
        try:
            return rules(op, *given)
        except Exception as error:
            # A warning is raised where the program has turned warnings into errors.
            if hasattr(error, "drygpu_rule") or isinstance(error, (torch.OutOfMemoryError, Warning)):
                raise
            records.write_fault(f"applying CUDA's rules to {op}")
            return fallback

    return answer


def _missing(op: str, host_key: str) -> None:
    layout = host_key.removesuffix("CPU")
    unsupported.refuse(f"the operator {op}{f' on {layout} tensors' if layout else ''}, which exists only as GPU code")


def install() -> None:
    core.answers("host_is_full")(arguments.refuse_for_host_memory)
    core.answers("missing")(_missing)
    core.answers("synchronizes")(_guarded(lambda op, values: waits.does_wait(Call(op, values)), fallback=False))
    core.answers("judge")(_guarded(_judge))
    core.answers("failure")(_guarded(_failure))
    core.answers("unsupported")(unsupported.refuse)
