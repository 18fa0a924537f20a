"""Deterministic mode refuses the CUDA kernels that cannot honour it. Many of them are backward passes."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding, Location

_WORDS = re.compile(r"(.+?) does not have a deterministic implementation")
# A kernel's name, and the words of the Python calls that lead to it.
_SPELLINGS = {
    "upsample": ("upsample", "interpolate"),
    "gridsampler": ("gridsample",),
    "nllloss": ("nllloss", "crossentropy"),
    "ctcloss": ("ctcloss",),
    "reflectionpad": ("reflectionpad", "pad"),
    "replicationpad": ("replicationpad", "pad"),
}


def explain(failure: Failure) -> Finding | None:
    if "not deterministic because it uses CuBLAS" in failure.headline:
        message = "Deterministic mode is on, and before torch 2.10 a matrix product then needs CUBLAS_WORKSPACE_CONFIG."
        fix = "Set CUBLAS_WORKSPACE_CONFIG=:4096:8 in the environment before the program first uses a GPU."
        return failure.finding("nondeterministic-operator", message, None, fix)
    if not (match := _WORDS.match(failure.headline)):
        return None
    forward = "backward" not in match[1]
    cause, listed = (
        (failure.crash, []) if forward else syntax.sole(_forward_calls(failure, match[1]), "it may be this call")
    )
    message = f"Deterministic mode is on, and on a GPU `{match[1]}` has no deterministic kernel."
    fix = "Use an operation that has one, or pass `warn_only=True` to `torch.use_deterministic_algorithms`."
    return failure.finding("nondeterministic-operator", message, cause, fix, listed)


def _forward_calls(failure: Failure, kernel: str) -> list[Location]:
    """The calls and layers behind the loss whose gradient this may be."""
    name = re.sub(r"backward.*|_", "", kernel)
    words = next((words for start, words in _SPELLINGS.items() if name.startswith(start)), (name,))

    def fits(spelling: str) -> bool:
        return spelling.lower().replace("_", "").startswith(words)

    flow = Flow(failure)
    nodes = flow.upstream(*flow.running_nodes, entering=("forward", "training_step"))
    calls = syntax.calls_among(nodes)
    models = filter(None, (flow.value(call.func) for call in calls))
    layers = (layer.made for model in models for layer in model.modules() if fits(layer.type) and not layer.users)
    calls += syntax.calls_among(node for line in layers for node in failure.sources.on_line(line))
    fitting = [call for call in calls if fits(syntax.called(call))]
    mode = re.search(r"(bi|tri)?(linear|cubic)", name)
    fitting = [call for call in fitting if not mode or mode[0] in ast.unparse(call)] or fitting
    # Pooling to a single value is a mean, which is deterministic.
    fitting = [call for call in fitting if not (call.args and syntax.text(call.args[-1]) in ("1", "(1, 1)"))] or fitting
    origins = [located(tensor.origin) for tensor in failure.operands]
    places = [syntax.where(call) for call in fitting]
    return [place for place in places if place in origins] or places
