"""The program asks for a GPU that the process does not have: a higher index, or any at all."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import spellings
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding

_ORDINAL = re.compile(
    r"invalid device ordinal|Invalid device (id|argument)|device index .*out of range|is not a valid (CUDA )?device",
    re.I,
)
_NO_GPU = re.compile(
    r"Found no NVIDIA driver|No CUDA GPUs are available|not compiled with CUDA"
    r"|no GPUs found|torch\.cuda\.\w+Tensor not available"
)


def explain(failure: Failure) -> Finding | None:
    count = failure.snapshot.gpus
    if _NO_GPU.search(failure.headline) and not count:
        return _no_gpu(failure)
    if not _ORDINAL.search(failure.headline):
        return None
    flow = Flow(failure)
    nodes = list(flow.upstream(*_device_arguments(flow)))
    too_high = [node for node in nodes if (_index(node) or 0) >= max(count, 1)]
    built = [node for node in nodes if syntax.called(node) == "device" or isinstance(node, ast.JoinedStr)]
    spelt = [node for node in too_high if str(syntax.literal(node)).startswith("cuda")]
    culprit = next(iter(spelt or built or too_high), None)
    asked = next((index for node in (*too_high, *nodes) if (index := _index_held(flow, node)) and index >= count), None)
    sees = {0: "no GPU", 1: "only cuda:0"}.get(count, f"only cuda:0 to cuda:{count - 1}")
    message = (
        f"The program asks for {f'cuda:{asked}' if asked else 'a GPU that is not there'}, but this process sees {sees}."
    )
    fix = "Choose an index below `torch.cuda.device_count()`."
    related = []
    if (visible := failure.snapshot.visible) and visible != ",".join(map(str, range(count))):
        message += f" CUDA_VISIBLE_DEVICES={visible} numbers the GPUs that it lists from 0."
        related = [syntax.where(node, "the GPUs are narrowed here") for node in narrowings(flow)]
    return failure.finding(
        "invalid-ordinal", message, syntax.where(culprit) if culprit else failure.crash, fix, related
    )


def narrowings(flow: Flow) -> list[ast.AST]:
    """The assignments to CUDA_VISIBLE_DEVICES that may have run."""
    names = (node for node in flow.sources.nodes("CUDA_VISIBLE") if syntax.literal(node) == "CUDA_VISIBLE_DEVICES")
    return [node for node in names if syntax.is_store(syntax.parent(node)) and flow.may_run(node)]


def _device_arguments(flow: Flow) -> list[ast.AST]:
    call = flow.crash
    if not isinstance(call, ast.Call):
        return []
    named = [given.value for given in call.keywords if given.arg and re.search("device|gpu|map_location", given.arg)]
    takes_one = syntax.called(call) in ("to", "cuda") or "device" in syntax.called(call)
    positional = call.args[:1] if takes_one else call.args[1:2] if syntax.called(call).endswith("Parallel") else []
    return [*named, *positional]


def _index(node: ast.AST) -> int | None:
    value = syntax.literal(node)
    if isinstance(value, str) and (match := re.fullmatch(r"(?:cuda:)?(?:\d+,)*(\d+)", value)):
        return int(match[1])
    return value if type(value) is int else None


def _index_held(flow: Flow, node: ast.AST) -> int | None:
    value = flow.value(node)
    return _index(ast.Constant(value.value)) if value and value.sort == "scalar" else None


def _no_gpu(failure: Failure) -> Finding:
    flow = Flow(failure)
    fix = 'Choose one `device` at the start ("cuda" if `torch.cuda.is_available()` else "cpu"), and use it here too.'
    argument = spellings.device_argument(flow.crash, flow) if flow.crash else None
    named = [node for node in flow.upstream(argument) if str(syntax.literal(node)).startswith("cuda")]
    cause = syntax.where(named[0]) if named else failure.crash
    return failure.finding("hardcoded-device", "This line insists on a GPU, and the machine has none.", cause, fix)
