"""Triton's own launcher and front end run, so they refuse what they would on a GPU. Its interpreter then computes."""

from __future__ import annotations

import gc
import importlib.util
import math
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from drygpu.machine import core, patch, unsupported

_OLDEST = (3, 5)  # the interpreter is built differently in earlier releases


def _properties(index: int) -> dict[str, int]:
    gpu = torch.cuda.get_device_properties(index)
    return {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "multiprocessor_count": gpu.multi_processor_count,
        "warpSize": gpu.warp_size,
        "sm_clock_rate": gpu.clock_rate,
        "mem_clock_rate": gpu.memory_clock_rate,
        "mem_bus_width": gpu.memory_bus_width,
    }


def _patch_driver(module: Any) -> None:
    """Replace the helper that Triton's driver would compile against libcuda. The driver gets the rest from torch."""
    utilities = SimpleNamespace(
        get_device_properties=_properties,
        get_current_device=torch.cuda.current_device,
        get_device_capability=torch.cuda.get_device_capability,
        load_binary=unsupported.refusing("a compiled Triton kernel"),
    )
    patch.replace(module, CudaUtils=lambda: utilities)


def _compile(source: Any, target: Any = None, options: Any = None, **rest: Any) -> Any:
    from drygpu.machine.libraries.triton.launcher import Kernel

    return Kernel(source, target, options)


def _tune_first_only(measure: Callable[..., list[float]]) -> Callable[..., list[float]]:
    """Times mean nothing here, so the first configuration that compiles wins, and the others are not run."""

    def measure_first(tuner: Any, *args: Any, **options: Any) -> list[float]:
        if getattr(tuner, "_drygpu_tuned_for", None) is tuner.nargs:  # `nargs` is a new dict at each call
            return [math.inf] * 3
        times = measure(tuner, *args, **options)
        if times[0] < math.inf:
            tuner._drygpu_tuned_for = tuner.nargs
        return times

    return measure_first


def _run_once(call: Callable[[], None], quantiles: Any) -> list[float]:
    """One trial run, so that a kernel that lacks `reset_to_zero` spoils its first result, as it does on a GPU."""
    call()
    return [0.0] * 3


def _tune_without_cache(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
    """Real runs that share the home folder must not find this choice in Triton's cache."""
    tune()
    return False


def _refuse_launch(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
    fix = "Use Triton {}.{} or newer, with NumPy installed and without TRITON_INTERPRET.".format(*_OLDEST)
    unsupported.refuse(f"the Triton kernel {kernel.fn.__module__}.{kernel.fn.__name__}", fix)


def _refuse_uncorrected_launches(interpreter: Any) -> None:
    patch.add(interpreter.InterpretedFunction, run=_refuse_launch, __getitem__=_refuse_launch)


def _convert_interpreted_functions(triton: Any, interpreted: type) -> None:
    """Make JITFunctions of those that TRITON_INTERPRET=1 made before `import torch`, which bypass our corrections."""
    old: list[Any] = [each for each in gc.get_objects() if type(each) is interpreted]
    new = {id(function): triton.JITFunction(function.fn, **function.kwargs) for function in old}
    for namespace in gc.get_referrers(*old):
        if type(namespace) is dict:
            namespace.update({name: new[id(value)] for name, value in namespace.items() if id(value) in new})
    for function in new.values():
        if function.module.startswith("triton.language") and hasattr(triton.language.tensor, function.__name__):
            patch.replace(triton.language.tensor, **{function.__name__: function})


def _patch_triton(triton: Any) -> None:
    if not hasattr(triton, "JITFunction") or not core.peek_device_count():
        return  # a program's own module of that name, or a machine on which Triton behaves as it does without drygpu
    patch.when_imported("triton.runtime.interpreter", _refuse_uncorrected_launches)
    release = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    if release < _OLDEST or importlib.util.find_spec("numpy") is None:
        patch.replace(triton.JITFunction, run=_refuse_launch)
        return
    for module in (triton, sys.modules["triton.compiler"]):
        patch.replace(module, compile=_compile)
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        _convert_interpreted_functions(triton, interpreter.InterpretedFunction)
    tuner = triton.runtime.Autotuner
    patch.replace(tuner, do_bench=staticmethod(_run_once), check_disk_cache=_tune_without_cache)
    patch.wrap(tuner, "_bench", _tune_first_only)


def _ignore_interpret_variable(knobs: Any) -> None:
    """With TRITON_INTERPRET=1, kernels would bypass the corrections in this package and compute wrong numbers."""
    if core.peek_device_count():
        patch.add(type(knobs.runtime), interpret=False)  # the setting cannot be read from its class


def install() -> None:
    patch.when_imported("triton.backends.nvidia.driver", _patch_driver)
    patch.when_imported("triton.knobs", _ignore_interpret_variable)
    patch.when_imported("triton", _patch_triton)
