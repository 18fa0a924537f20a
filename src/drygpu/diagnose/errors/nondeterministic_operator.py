"""Deterministic mode refuses the CUDA kernels that cannot honour it. Many of them are backward passes."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.source import syntax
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
    if not (match := _WORDS.match(failure.headline)):
        return None
    switches = failure.sources.calls("use_deterministic_algorithms")
    switches += [call for call in failure.sources.calls("Trainer") if syntax.keyword(call, "deterministic")]
    switch = next((syntax.where(call, "deterministic mode is switched on here") for call in switches), None)
    cause = _forward_call(failure, match[1]) if "backward" in match[1] else failure.crash
    message = f"Deterministic mode is on, and on a GPU `{match[1]}` has no deterministic kernel."
    fix = "Use an operation that has one, or pass `warn_only=True` to `torch.use_deterministic_algorithms`."
    return failure.finding(
        "nondeterministic-operator", message, cause or (switch and Location(switch.file, switch.line)), fix, [switch]
    )


def _forward_call(failure: Failure, kernel: str) -> Location | None:
    """The call whose gradient this is. Of several that fit, the one whose line made an operand of the kernel."""
    name = re.sub(r"backward.*|_", "", kernel)
    words = next((words for start, words in _SPELLINGS.items() if name.startswith(start)), (name,))
    calls = [node for node in failure.sources.nodes() if isinstance(node, ast.Call)]
    fitting = [call for call in calls if syntax.called(call).lower().replace("_", "").startswith(words)]
    mode = re.search(r"(bi|tri)?(linear|cubic)", name)
    fitting = [call for call in fitting if not mode or mode[0] in ast.unparse(call)] or fitting
    fitting = [call for call in fitting if not (call.args and syntax.text(call.args[-1]) in ("1", "(1, 1)"))] or fitting
    origins = [located(tensor.origin) for _, tensor in failure.operator.operands] if failure.operator else []
    places = [syntax.where(call) for call in fitting]
    return next((place for place in places if place in origins), places[0] if places else None)
