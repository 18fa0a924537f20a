"""torch.compile and TorchScript trace as usual. What would become GPU code runs operator by operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import core, patch, unsupported
from drygpu.protocol import records

_NOTE = (
    "torch.compile traced the program as usual, but its graphs ran operator by operator: "
    "Inductor's code generation, Triton kernels and CUDA graphs were not exercised."
)


def _without_code_generation(graph: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    """Dynamo and AOTAutograd raise the errors that a program can cause, and both still run."""
    from torch._dynamo.backends.debugging import aot_eager, boxed_nop
    from torch._inductor import config

    from drygpu.machine.libraries.traced_strides import conform

    def interpret(module: Any, examples: Any) -> Any:
        return boxed_nop(conform(module), examples)

    records.write_note(_NOTE)
    settings = options.get("config_patches") or {}
    if settings.get("triton.cudagraphs", config.triton.cudagraphs):
        from drygpu.machine.cuda import compiled_outputs

        return compiled_outputs.backend(interpret, settings)(graph, inputs)
    return aot_eager(graph, inputs, fw_compiler=interpret, bw_compiler=interpret)


def _patch_inductor(module: Any) -> None:
    """Cover the callers that reach Inductor without torch.compile's wrapper.

    Ahead-of-time compilation must produce files, so it goes on to the scheduler, which refuses GPU code.
    """

    def interpreting(compile_fx: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_fx)
        def compile_or_interpret(*args: Any, **options: Any) -> Any:
            ahead_of_time = module.V.aot_compilation is True
            return (compile_fx if ahead_of_time else _without_code_generation)(*args, **options)

        return compile_or_interpret

    patch.wrap(module, "compile_fx", interpreting)


def _only_for_the_host(create_backend: Callable[..., Any]) -> Callable[..., Any]:
    def create_host_backend(scheduler: Any, device: torch.device) -> Any:
        if device.type == "cuda":
            unsupported.refuse("Inductor's code generation for a GPU, which AOTInductor needs")
        return create_backend(scheduler, device)

    return create_host_backend


def _patch_scheduler(module: Any) -> None:
    patch.wrap(module.Scheduler, "create_backend", _only_for_the_host)


def _patch_cudagraphs(module: Any) -> None:
    patch.replace(module, cudagraphs=_without_code_generation)
    patch.replace(module.CudagraphsBackend, reset=staticmethod(lambda: None))


def _as_one_kernel(compute_scores: Callable[..., Any]) -> Callable[..., Any]:
    """FlexAttention's eager code copies a number from the host, which a capture forbids. Its real kernel does not."""

    @functools.wraps(compute_scores)
    def compute_outside_capture(query: torch.Tensor, *args: Any, **options: Any) -> Any:
        if type(query) is not torch.Tensor or not (query.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compute_scores(query, *args, **options)
        core.native.set_capturing(False)  # the graph has recorded the whole operator as one step
        try:
            return compute_scores(query, *args, **options)
        finally:
            core.native.set_capturing(True)

    return compute_outside_capture


def _patch_flex_attention(module: Any) -> None:
    patch.wrap(module, "_math_attention_inner", _as_one_kernel)


def install() -> None:
    patch.replace(
        torch._TorchCompileInductorWrapper,
        __call__=lambda self, graph, inputs, **options: _without_code_generation(
            graph, inputs, config_patches=self.config
        ),
        reset=lambda self: None,
    )
    patch.when_imported("torch._inductor.compile_fx", _patch_inductor)
    patch.when_imported("torch._inductor.scheduler", _patch_scheduler)
    patch.when_imported("torch._dynamo.backends.cudagraphs", _patch_cudagraphs)
    patch.when_imported("torch._higher_order_ops.flex_attention", _patch_flex_attention)

    # After a few calls TorchScript's fuser would hand element-wise operators to NVRTC.
    torch._C._jit_override_can_fuse_on_gpu(False)
    patch.replace(torch._C, _jit_override_can_fuse_on_gpu=lambda allowed: None)
