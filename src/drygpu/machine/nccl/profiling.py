"""The `nccl:*` events that the profiler shows for each call."""

from __future__ import annotations

import threading

import torch

from drygpu.machine.nccl.collectives import Plan, Seat

# By operator, where the event is not named as the call is.
_NAMES = {
    "allreduce_coalesced_": "allreduce_coalesced",
    "_allgather_base_": "_all_gather_base",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "barrier": "all_reduce_barrier",
}


def record(operator: str, plan: Plan, seat: Seat) -> None:
    if not torch.autograd._profiler_enabled():
        return
    name = _NAMES.get(operator, plan.call)
    if plan.peer is not None:
        name += f" {seat.number}{'->' if plan.call == 'send' else '<-'}{plan.peer}"
    given = (plan.inputs or [plan.subject]) if plan.unsplit is None else [plan.unsplit]
    handle = torch.autograd._record_function_with_args_enter(f"nccl:{name}", *given)
    # NCCL's events are asynchronous, which to the profiler means that they end on another thread.
    future: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(handle, future)
    ending = threading.Thread(target=future.set_result, args=[None])
    ending.start()
    ending.join()
