"""One file for each kind of cause. The first function that recognises a failure explains it."""

from __future__ import annotations

from collections.abc import Callable

from drygpu.diagnose.errors import (
    autocast_refusal,
    checkpoint_device,
    cuda_after_fork,
    cuda_graph_output_overwritten,
    device_assert,
    device_mismatch,
    dtype_mismatch,
    dtype_not_on_cuda,
    generator_device,
    global_rank_as_device,
    graph_capture,
    invalid_ordinal,
    kernel_limit,
    module_not_moved,
    must_be_on_cpu,
    nccl_refusal,
    nondeterministic_operator,
    optimizer_before_move,
    out_of_memory,
    parameter_lost,
    replica_parameters,
    replica_state_lost,
    replica_uses_original,
    rnn_backward_in_eval,
    ungatherable_output,
    unsupported,
    unused_parameter,
    wrapper_attribute,
    wrapper_prefix,
    wrong_first_device,
    wrong_split,
)
from drygpu.diagnose.errors.installed_package import looking_inside
from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding

CAUSES: list[Callable[[Failure], Finding | None]] = [
    unsupported.explain,
    # Causes that only a process group has come early, since they refine the general ones.
    nccl_refusal.explain,
    nccl_refusal.gloo_only,
    global_rank_as_device.explain,
    unused_parameter.explain,
    parameter_lost.explain,
    wrapper_prefix.explain,
    wrapper_attribute.explain,
    checkpoint_device.explain,
    cuda_after_fork.explain,
    graph_capture.explain,
    cuda_graph_output_overwritten.explain,
    kernel_limit.explain,
    invalid_ordinal.explain,
    device_assert.explain,
    out_of_memory.explain,
    generator_device.explain,
    looking_inside(wrong_first_device.explain),
    replica_parameters.explain,
    must_be_on_cpu.explain,
    optimizer_before_move.explain,
    looking_inside(module_not_moved.explain),
    replica_state_lost.explain_shared,
    looking_inside(device_mismatch.explain),
    autocast_refusal.explain,
    nondeterministic_operator.explain,
    rnn_backward_in_eval.explain,
    dtype_mismatch.explain,
    dtype_not_on_cuda.explain,
    wrong_split.explain,
    ungatherable_output.explain,
    replica_uses_original.explain,
    replica_state_lost.explain,
]
