"""torch.compile and TorchScript trace as usual. What would become GPU code runs operator by operator."""

from __future__ import annotations

import functools
from typing import Any

import torch

from drygpu.machine import patch, unsupported
from drygpu.machine.patch import when_imported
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
    """For `backend=inductor` by other routes. Ahead-of-time compilation wants files, so it goes on to the scheduler."""
    compile_fx = module.compile_fx

    @functools.wraps(compile_fx)
    def compile_or_interpret(*args: Any, **options: Any) -> Any:
        ahead_of_time = module.V.aot_compilation is True
        return (compile_fx if ahead_of_time else _without_code_generation)(*args, **options)

    module.compile_fx = compile_or_interpret


def _patch_scheduler(module: Any) -> None:
    create_backend = module.Scheduler.create_backend

    def create_host_backend(scheduler: Any, device: torch.device) -> Any:
        if device.type == "cuda":
            unsupported.refuse("Inductor's code generation for a GPU, which AOTInductor needs")
        return create_backend(scheduler, device)

    module.Scheduler.create_backend = create_host_backend


def _patch_cudagraphs(module: Any) -> None:
    module.cudagraphs = _without_code_generation
    module.CudagraphsBackend.reset = staticmethod(lambda: None)


def install() -> None:
    wrapper = torch._TorchCompileInductorWrapper
    wrapper.__call__ = lambda self, graph, inputs, **options: _without_code_generation(
        graph, inputs, config_patches=self.config
    )
    wrapper.reset = lambda self: None
    when_imported("torch._inductor.compile_fx", _patch_inductor)
    when_imported("torch._inductor.scheduler", _patch_scheduler)
    when_imported("torch._dynamo.backends.cudagraphs", _patch_cudagraphs)

    # After a few calls TorchScript's fuser would hand element-wise operators to NVRTC.
    torch._C._jit_override_can_fuse_on_gpu(False)
    patch.replace(torch._C, _jit_override_can_fuse_on_gpu=lambda allowed: None)
