"""One file for each kind of cause. The first function that recognises a failure explains it."""

from __future__ import annotations

from collections.abc import Callable

from drygpu.diagnose import distributed
from drygpu.diagnose.causes import (
    autocast,
    checkpoint_device,
    device_assert,
    first_device,
    fork,
    generator_device,
    graph_capture,
    half_precision,
    mismatch,
    missing_gpu,
    missing_kernel,
    must_be_on_cpu,
    nondeterminism,
    not_on_gpu,
    optimizer_state,
    out_of_memory,
    parameter_lost,
    real_driver,
    replica_parameters,
    replica_state,
    rnn_in_eval,
    ungatherable,
    wrapper_attribute,
    wrapper_prefix,
    wrong_split,
)
from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding

CAUSES: list[Callable[[Failure], Finding | None]] = [
    real_driver.explain,
    # Causes that only a process group has come early, since they refine the general ones.
    *distributed.CAUSES,
    parameter_lost.explain,
    wrapper_prefix.explain,
    wrapper_attribute.explain,
    checkpoint_device.explain,
    fork.explain,
    graph_capture.explain,
    missing_gpu.explain,
    device_assert.explain,
    out_of_memory.explain,
    generator_device.explain,
    first_device.explain,
    replica_parameters.explain,
    must_be_on_cpu.explain,
    optimizer_state.explain,
    not_on_gpu.explain,
    replica_state.explain_shared,
    mismatch.explain,
    autocast.explain,
    nondeterminism.explain,
    rnn_in_eval.explain,
    half_precision.explain,
    missing_kernel.explain,
    wrong_split.explain,
    ungatherable.explain,
    replica_state.explain,
]
