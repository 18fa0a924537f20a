"""With `mode="reduce-overhead"` a compiled graph's outputs lie in a CUDA graph's memory, which the next step reuses.

Here the graphs run eagerly, and this file keeps the account that torch's CUDAGraphTreeManager would. torch makes the
outputs of a graph's first two runs raise an error once they are overwritten. Later outputs change without one, so
using them is a warning. A graph that Inductor might leave out of CUDA graphs is taken to be left out.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config, utils
from torch._inductor.cudagraph_trees import CompilationMode, CUDAGraphTreeManager
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from drygpu import usercode
from drygpu.findings import Finding, Location
from drygpu.machine import core
from drygpu.machine.rules.call import Refusal, refusal
from drygpu.protocol import records
from drygpu.protocol.site import site_at

Boxed = Callable[[list[Any]], Any]
Compiler = Callable[[Any, Any], Boxed]

_CHECKED_RUNS = 2  # torch checks a graph's outputs in the run that warms it up and in the run that records it

# Settings that keep some graphs out of CUDA graphs, or save their outputs. Older releases lack some.
_EXCEPTIONS = """cudagraph_policy triton.cudagraph_skip_dynamic_graphs triton.cudagraph_capture_sizes
    triton.cudagraph_min_partition_size triton.cudagraph_trees_generation_cloning""".split()


@dataclass(frozen=True)
class _Run:
    """What an error or a warning says about the overwritten outputs of a run."""

    call: Location | None  # the user's call of the compiled function
    gradients: bool  # they came from a backward graph
    raises: bool = False  # using them is an error, and not only a warning


@dataclass
class _Output:
    storage: StorageWeakRef
    graph: object
    run: _Run


@dataclass
class _Gpu:
    step: int | None = None
    awaits_backward: bool = False  # no new step begins before the backward pass, unless the program marks one
    checked: bool = False  # whether the last run was one of its graph's first
    outputs: list[_Output] = field(default_factory=list)  # of this step
    stale: list[_Output] = field(default_factory=list)  # of earlier steps, good until their graph runs again

    def begin_run(self) -> None:
        step = CUDAGraphTreeManager.get_curr_generation()
        if step != self.step and (CUDAGraphTreeManager.user_invoked_mark_step() or not self.awaits_backward):
            ended, self.outputs = self.outputs, []
            if self.checked:
                _overwrite(ended, raises=True)
            else:
                self.stale += ended
        self.step = step

    def end_run(self, graph: object, outputs: list[_Output], checked: bool) -> None:
        _overwrite([output for output in self.stale if output.graph == graph], raises=False)
        self.stale = [output for output in self.stale if output.graph != graph and not output.storage.expired()]
        self.outputs = [output for output in self.outputs if not output.storage.expired()] + outputs
        self.checked = checked


_gpus: dict[int, _Gpu] = collections.defaultdict(_Gpu)
_runs: list[_Run] = []  # the core's token for one is its position plus 1


@functools.cache
def _token(run: _Run) -> int:
    _runs.append(run)
    return len(_runs)


def _overwrite(outputs: list[_Output], raises: bool) -> None:
    for output in outputs:
        if (storage := torch.UntypedStorage._new_with_weak_ptr(output.storage.cdata)) is not None:
            core.native.mark_overwritten(storage._cdata, _token(_Run(output.run.call, output.run.gradients, raises)))


@core.answers("overwritten_use")
def _used(token: int, site: int) -> Refusal | None:
    run = _runs[token - 1]
    if run.raises:
        trace = f'File "{run.call.file}", line {run.call.line}' if run.call else "[Could not find stack trace]"
        return refusal(
            f"Error: accessing {'gradient ' * run.gradients}tensor output of CUDAGraphs that has been overwritten by a "
            f"subsequent run. Stack trace: {trace}. To prevent overwriting, clone the tensor outside of "
            "torch.compile() or call torch.compiler.cudagraph_mark_step_begin() before each model invocation."
        )
    use = site_at(site)
    finding = Finding(
        "cuda-graph-output-overwritten",
        "warning",
        f"{'A gradient' if run.gradients else 'An output'} of this compiled call is used after its CUDA graph has run "
        "again. On a GPU it then holds the later run's values, and no error is raised.",
        cause=run.call,
        related=(use.location("it is used here"),) if use else (),
        fix="Keep a `.clone()` of it, made before the next call.",
    )
    records.write_finding(finding)
    return None


def _compiled_call() -> Location | None:
    """The user's line that entered torch.compile. The frames inside it may be the user's too."""
    frames = usercode.frames_from(sys._getframe(1))
    entries = [frame for frame in frames if frame.f_code.co_filename.endswith("_dynamo/eval_frame.py")]
    return next(iter(usercode.user_stack(entries[-1])), None) if entries else None


def _devices(module: Any) -> set[torch.device]:
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def _is_captured(module: Any) -> bool:
    """Inductor captures work on one GPU that never waits for the host, and writes no input but the model's own."""
    traced = torch._guards.TracingContext.try_get()
    inputs = traced.fw_metadata if traced else None
    return (
        inputs is not None
        and all(at in inputs.static_input_indices for at, each in enumerate(inputs.input_info) if each.mutates_data)
        and len(_devices(module)) == 1
        and utils.get_first_incompatible_cudagraph_node(module) is None
        and not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in module.graph.nodes)
    )


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (value for value in values if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda)
    return {(storage := tensor.untyped_storage())._cdata: storage for tensor in tensors}


class _Region:
    """One traced piece of the program: an inference graph, or a forward and a backward graph."""

    def __init__(self, interpret: Compiler, captured: bool) -> None:
        self._interpret = interpret
        self._captured = captured  # a backward graph is captured only if its forward is
        self._call: Location | None = None

    def compile(self, mode: CompilationMode, module: Any, examples: Any) -> Boxed:
        self._captured = captured = self._captured and _is_captured(module)
        gpus = [_gpus[device.index] for device in _devices(module) if device.type == "cuda"]
        plain = self._interpret(module, examples)
        counts: collections.Counter[tuple[int, ...]] = collections.Counter()

        def run_captured(gpu: _Gpu, inputs: list[Any]) -> Any:
            sizes = tuple(value for value in inputs if isinstance(value, int))  # each set of sizes has its own graph
            counts[sizes] += 1
            if mode != CompilationMode.BACKWARD:  # autograd's thread has none of the user's frames
                self._call = _compiled_call()
            run, graph = _Run(self._call, mode == CompilationMode.BACKWARD), (plain, sizes)
            given = [StorageWeakRef(storage) for storage in _storages(inputs).values()]
            gpu.begin_run()
            results = plain(inputs)
            made = {StorageWeakRef(storage) for storage in _storages(results).values()}.difference(given)
            gpu.end_run(graph, [_Output(storage, graph, run) for storage in made], counts[sizes] <= _CHECKED_RUNS)
            return results

        @core.untraced
        def run_graph(inputs: list[Any]) -> Any:
            results = run_captured(gpus[0], inputs) if captured and gpus else plain(inputs)
            for gpu in gpus if mode != CompilationMode.INFERENCE else ():
                gpu.awaits_backward = mode == CompilationMode.FORWARD
            return results

        run_graph._boxed_call = True  # type: ignore[attr-defined]
        return run_graph


def backend(interpret: Compiler, settings: dict[str, Any]) -> Compiler:
    """The backend for one region. `settings` are the changes that torch.compile makes to Inductor's own."""
    settings = config.get_config_copy() | settings
    region = _Region(interpret, settings["triton.cudagraph_trees"] and not any(map(settings.get, _EXCEPTIONS)))
    return aot_autograd(
        fw_compiler=functools.partial(region.compile, CompilationMode.FORWARD),
        bw_compiler=functools.partial(region.compile, CompilationMode.BACKWARD),
        inference_compiler=functools.partial(region.compile, CompilationMode.INFERENCE),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
