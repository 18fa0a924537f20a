"""Notes the calls in a step that are known to make several GPUs train to other numbers than one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import functional
from torch.optim import lr_scheduler

from drygpu.machine import backward, patch
from drygpu.machine.compare import samples, scripting, sketches, steps, tensors, trace
from drygpu.machine.nccl import announcements
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import history
from drygpu.protocol import records
from drygpu.protocol.site import Site

_IGNORED = -100  # the default of `ignore_index`
_ELEMENTWISE_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
_schedules: weakref.WeakKeyDictionary[Any, Site | None] = weakref.WeakKeyDictionary()  # of pipelines


def install() -> None:
    announcements.collective.listeners.append(_collective)
    for name in ("cross_entropy", "nll_loss"):
        patch.observe(functional, name, after=_class_loss)
        scripting.keep(functional, name)
    for name in _ELEMENTWISE_LOSSES.split():
        patch.observe(functional, name, after=_elementwise_loss)
        scripting.keep(functional, name)
    for scheduler in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        patch.observe(scheduler, "step", before=_scheduling)
    patch.observe(torch.optim.Optimizer, "load_state_dict", before=_loading)
    patch.observe(torch.amp.GradScaler, "update", before=_updating)
    patch.when_imported("torch.distributed.tensor", _watch_placements)
    patch.when_imported("torch.distributed.pipelining.schedules", _watch_schedules)


def _collective(call: str, inputs: Sequence[torch.Tensor], members: tuple[int, ...], stack: Stack) -> None:
    floats = [each for each in inputs if each.is_floating_point()]
    if not floats or call == "barrier":
        return
    line = stack.lines[0] if stack.lines else None
    if steps.is_past_backward():
        if "reduce" in call:
            samples.note_dtype(floats[0].dtype)
        if not stack.via:
            trace.add_clue("reduction", line, backward.is_running())
    elif samples.is_in_forward and not any(map(stack.passes_through, ("/fsdp/", "/distributed/tensor/"))):
        if stack.passes_through("/autograd/function.py"):
            trace.add_clue("function", None if stack.via else line, _applying_line(stack))
        elif "gather" in call or any(each.requires_grad for each in tensors.given_to(stack)):
            trace.add_clue("cut", line, call)


def _applying_line(stack: Stack) -> Site | None:
    """The first line outside the Function, and outside a helper that only applies it."""
    callers = list(zip(stack.user, stack.lines, strict=True))[0 if stack.via else 1 :]
    methods = (line for frame, line in callers if frame.f_code.co_name == "forward")
    return next(methods, callers[0][1] if callers else None)


def _class_loss(
    caller: FrameType, result: Any, input: Any, target: Any, weight: Any = None, *rest: Any, **named: Any
) -> None:
    if not _is_mean(result, named) or target.is_floating_point():
        return
    with tensors.reading():
        if (labels := tensors.on_host(target)) is not None:
            labels = labels[labels != named.get("ignore_index", _IGNORED)].long()
            weights = None if weight is None else tensors.on_host(weight)
            count = len(labels) if weights is None else float(weights[labels].sum())
            trace.add_clue("mean loss", history.user_site(caller), count)


def _elementwise_loss(caller: FrameType, result: Any, input: Any, *rest: Any, **named: Any) -> None:
    if _is_mean(result, named):
        trace.add_clue("mean loss", history.user_site(caller), input.numel())


def _is_mean(result: torch.Tensor, named: dict[str, Any]) -> bool:
    return result.requires_grad and not result.dim() and named.get("reduction", "mean") == "mean"


def _loading(caller: FrameType, *arguments: Any, **named: Any) -> None:
    trace.add_clue("loaded", history.user_site(caller), "optimizer")


def _scheduling(caller: FrameType, scheduler: Any, *arguments: Any, **named: Any) -> None:
    if caller.f_code.co_name != "_initial_step":
        trace.add_clue("scheduler", history.user_site(caller), type(scheduler).__name__)


def _updating(caller: FrameType, scaler: Any, *arguments: Any, **named: Any) -> None:
    states = getattr(scaler, "_per_optimizer_states", {}).values()
    with tensors.reading():
        flags = (tensors.on_host(flag) for state in states for flag in state["found_inf_per_device"].values())
        if any(flag is not None and flag.item() for flag in flags):
            trace.add_clue("skipped", history.user_site(caller))


def _watch_placements(module: Any) -> None:
    for name in ("full_tensor", "to_local"):
        patch.observe(module.DTensor, name, after=functools.partial(_made_local, name))


def _made_local(name: str, caller: FrameType, result: Any, tensor: Any, *, grad_placements: Any = None) -> None:
    """The gradient of a whole tensor is taken to be equal on all ranks. Measure whether it is."""
    is_whole = name == "full_tensor" or all(each.is_replicate() for each in tensor.placements)
    line = history.user_site(caller)
    if not (is_whole and grad_placements is None and result.grad_fn and line and line[0] == caller.f_code.co_filename):
        return

    def measure(gradient: torch.Tensor) -> None:
        with records.guard("recording a gradient"), tensors.reading():
            if (values := tensors.on_host(gradient)) is not None:
                sketch = sketches.of(values, tensors.whole(values.shape), tuple(values.shape))
                trace.add_clue("replicated", line, sketch)

    result.register_hook(measure)


def _watch_schedules(module: Any) -> None:
    patch.observe(module._PipelineSchedule, "__init__", after=_schedule_built)
    for schedule in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        patch.observe(schedule, "step", before=_schedule_stepping)


def _schedule_built(caller: FrameType, result: None, schedule: Any, *arguments: Any, **named: Any) -> None:
    _schedules[schedule] = history.user_site(caller)


def _schedule_stepping(caller: FrameType, schedule: Any, *arguments: Any, **named: Any) -> None:
    if schedule in _schedules and torch.is_grad_enabled():
        divisor = schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1
        trace.add_clue("pipeline", _schedules[schedule], (divisor, schedule._n_microbatches))
