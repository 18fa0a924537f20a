"""A few things live on the CPU by design: NumPy arrays, pinned memory, sequence lengths and random state."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose import source
from drygpu.diagnose.failure import Failure, Value, located
from drygpu.diagnose.flow import Flow, operands
from drygpu.diagnose.stray import family, syntax
from drygpu.findings import Finding, Location

_KIND = "must-be-on-cpu"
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
    """The GPU tensor that a library's function got under that name, or else the last one that the user passed."""
    for frame in reversed(failure.frames):
        if not frame.user and (value := frame.locals.get(name)) and value.on_gpu:
            return value
    flow = Flow(failure)
    values = [flow.value(node) for node in operands(flow.crash)] if flow.crash else []
    return next((value for value in reversed(values) if value and value.is_tensor and value.on_gpu), None)


def _moved(failure: Failure, what: str, name: str) -> Finding:
    tensor, flow = _given(failure, name), Flow(failure)
    message = f"{what} must be on the CPU, but it is on {tensor.device if tensor else 'a GPU'}."
    made = failure.sources.at(tensor.origin) if tensor else None
    if made is not None and source.called(made) == "load":
        why, fix = (
            "`map_location` moves every tensor of the checkpoint, this one too.",
            'Load with `map_location="cpu"`, or call `.cpu()` on it.',
        )
        return failure.finding(_KIND, f"{message} {why}", source.where(made), fix)
    if made is not None and (syntax.is_move(made, flow) or syntax.is_factory(made)):
        fix = "Leave it on the CPU, or call `.cpu()` on it where it is used."
        return failure.finding(_KIND, f"{message} `{source.text(made)}` puts it there.", source.where(made), fix)
    why = " DataParallel moves every tensor argument to the replica's GPU." if family.replica_device(failure) else ""
    related = [located(tensor.origin, "it gets to the GPU here")] if tensor else []
    return failure.finding(_KIND, message + why, failure.crash, "Call `.cpu()` on it in this call.", related)


def _numpy(failure: Failure) -> Finding:
    flow = Flow(failure)
    message = "NumPy can read only CPU memory, and this call gives it a GPU tensor."
    if flow.crash is not None and source.called(flow.crash) != "numpy" and (collected := _collected(flow)):
        message = "NumPy can read only CPU memory, and the list that it is given is filled with GPU tensors."
        return failure.finding(_KIND, message, collected, "Store `.item()` or `.detach().cpu()` of each value.")
    return failure.finding(_KIND, message, failure.crash, "Call `.detach().cpu()` on the tensor first.")


def _collected(flow: Flow) -> Location | None:
    assert flow.crash is not None
    for operand in operands(flow.crash):
        value = flow.value(operand)
        if value and value.sort == "container" and any(tensor.on_gpu for tensor in value.tensors()):
            for node in flow.upstream(operand):
                if isinstance(node, ast.Name | ast.Attribute) and (filled := flow.fillings(node)):
                    return source.where(filled[0])
    return None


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
    built = next((located(site) for each in own or pinning for site in each.history.get("made", ())), None)
    asking = [call for call in failure.sources.nodes("pin_memory") if source.keyword(call, "pin_memory")]
    built = built or next(map(source.where, asking), None)
    flow = Flow(failure)
    moves = [
        node
        for node in failure.sources.nodes("__getitem__")
        if syntax.is_move(node, flow) and source.called(node) != "cpu"
    ]
    in_dataset = [
        source.where(node, "the dataset moves its items here")
        for node in moves
        if getattr(source.scope_of(node), "name", "") == "__getitem__"
    ]
    return failure.finding(_KIND, message, built, fix, in_dataset[:1])
