"""A few things live on the CPU by design: NumPy arrays, pinned memory, sequence lengths and random state."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family, spellings
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, operands
from drygpu.findings import Finding, Location

_KIND = "must-be-on-cpu"
_JOINS = ("cat", "concat", "stack", "detach", "flatten", "view", "reshape", "squeeze", "array", "asarray")
_WANTS_CPU = re.compile(
    r"(should|must|[Ee]xpected .*to) be (a |an |on |on the )?(1D )?CPU|to be on cpu|expected .* on CPU", re.I
)


def explain(failure: Failure) -> Finding | None:
    headline = failure.headline
    if re.search(r"can't convert cuda\S* device type tensor to numpy", headline):
        return _numpy(failure)
    if "cannot pin" in headline and "cuda" in headline.lower():
        return _pinning(failure)
    if "RNG state must be" in headline or "expected a torch.ByteTensor" in headline:
        return _moved(failure, "A random generator's state", "new_state") if _given(failure, "new_state") else None
    if _WANTS_CPU.search(headline) and "same device" not in headline:
        named = re.match(r"'(\w+)' argument", headline)
        return _moved(failure, f"`{named[1]}`" if named else "One argument of this call", named[1] if named else "")
    return None


def _given(failure: Failure, name: str) -> Value | None:
    """The GPU tensor that a library's function got under that name, or else the likeliest that the user passed."""
    flow = Flow(failure)
    for frame in reversed(failure.frames):
        value = None if frame.user else frame.locals.get(name)
        if value and value.on_gpu and located(value.origin) != failure.crash:  # or else the library computed it
            return value
    values = [flow.value(node) for node in flow.crash_operands]
    given = [
        tensor for value in values if value and value.sort != "object" for tensor in value.tensors() if tensor.on_gpu
    ]
    return min(given, key=lambda tensor: ("int" not in tensor.dtype, len(tensor.shape)), default=None)


def _moved(failure: Failure, what: str, name: str) -> Finding:
    tensor, flow = _given(failure, name), Flow(failure)
    message = f"{what} must be on the CPU, but it is on {tensor.device if tensor else 'a GPU'}."
    made = failure.sources.at(tensor.origin) if tensor else None
    if made is not None and syntax.called(made) == "load":
        why, fix = (
            "`map_location` moves every tensor of the checkpoint, this one too.",
            'Load with `map_location="cpu"`, or call `.cpu()` on it.',
        )
        return failure.finding(_KIND, f"{message} {why}", syntax.where(made), fix)
    if made is not None and (spellings.is_move(made, flow) or spellings.is_factory(made)):
        fix = "Leave it on the CPU, or call `.cpu()` on it where it is used."
        return failure.finding(_KIND, f"{message} `{syntax.text(made)}` puts it there.", syntax.where(made), fix)
    if tensor and family.replica_device(failure) and syntax.function_name(made) != "forward":
        why = "DataParallel moves every tensor argument to the replica's GPU."
        return failure.finding(_KIND, f"{message} {why}", failure.crash, "Call `.cpu()` on it in this call.")
    reordered = syntax.called(made) in ("sort", "index_select") or isinstance(made, ast.Subscript)
    if made is not None and not reordered:
        return failure.finding(_KIND, f"{message} It is computed there.", syntax.where(made), "Add `.cpu()` to it.")
    return failure.finding(_KIND, message, failure.crash, "Call `.cpu()` on it in this call.")


def _numpy(failure: Failure) -> Finding:
    flow = Flow(failure)
    message = "NumPy can read only CPU memory, and this call gives it a GPU tensor."
    calls = failure.sources.candidates(failure.crash_site)
    given = [node for call in calls for node in operands(call)]
    elsewhere = [
        node for node in given if (value := flow.value(node)) and not any(each.on_gpu for each in value.tensors())
    ]
    converting = failure.library_frame("torch/_tensor.py", "__array__")
    made = failure.sources.at(converting.locals["self"].origin) if converting else None
    joined = [made] if made is not None and syntax.called(made) in _JOINS else []
    cause, listed = _handed_over(flow, [*joined, *(node for node in given if node not in elsewhere)])
    if listed:
        message = "NumPy can read only CPU memory, and what it is given was collected as GPU tensors."
        return failure.finding(_KIND, message, cause, "Store `.item()` or `.detach().cpu()` of each value.")
    return failure.finding(_KIND, message, cause or failure.crash, "Call `.detach().cpu()` on the tensor first.")


def _handed_over(flow: Flow, nodes: list[ast.AST], depth: int = 8) -> tuple[Location | None, bool]:
    """The line that put GPU results into a list (True), or returned them from a helper (False), still on the GPU.

    `depth` ends the search at a variable that is computed from itself.
    """
    for node in nodes if depth else ():
        earlier: list[ast.AST] = []
        if isinstance(node, ast.Name | ast.Attribute):
            if filled := [each for each in flow.fillings(node) if not _leaves_the_gpu(each)]:
                return syntax.where(filled[0]), True
            earlier = flow.inputs(node)
        elif isinstance(node, ast.ListComp) and not _leaves_the_gpu(node.elt):
            return syntax.where(node), True
        elif isinstance(node, ast.Subscript):
            earlier = [node.value]
        elif isinstance(node, ast.Call) and syntax.called(node) in _JOINS:
            earlier = operands(node)
        elif isinstance(node, ast.Call):
            of_helpers = (each for each in flow.results(node) if syntax.function_name(each) != "forward")
            if returned := [each for each in of_helpers if not _leaves_the_gpu(each)]:
                line, is_collected = _handed_over(flow, [*returned], depth - 1)
                return line or syntax.where(returned[0]), is_collected
        line, is_collected = _handed_over(flow, earlier, depth - 1)
        if line:
            return line, is_collected
    return None, False


def _leaves_the_gpu(node: ast.AST) -> bool:
    return any(syntax.called(each) in ("cpu", "item", "tolist", "numpy") for each in ast.walk(node))


def _pinning(failure: Failure) -> Finding:
    message = "Only CPU memory can be pinned, and this tensor is already on a GPU."
    fetch = failure.library_frame("_utils/pin_memory.py", "pin_memory")
    if fetch is None:
        return failure.finding(_KIND, message, failure.crash, "Pin it before moving it, or drop the call.")
    message = "A loader with `pin_memory=True` can pin only CPU tensors, and its batches are already on a GPU."
    fix = "Keep the dataset on the CPU and move each batch in the loop, or set `pin_memory=False`."
    pinning = [value for value in failure.objects if value.is_a("DataLoader") and value.scalar("pin_memory")]
    iterator = failure.instance("_BaseDataLoaderIter")
    own = [each for each in pinning if iterator and each.members.get("dataset") is iterator.members.get("_dataset")]
    made = (located(site) for each in own or pinning for site in each.history.made[:1])
    built, listed = syntax.sole(filter(None, made), "this loader pins its batches")
    batch = fetch.locals.get("data")
    return failure.finding(
        _KIND, message, built, fix, [*listed, located(batch.origin if batch else None, "the batch is made here")]
    )
