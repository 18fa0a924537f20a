"""Half precision met single precision, or GradScaler met half-precision weights."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose import misplaced
from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family, spellings
from drygpu.diagnose.reporting import located, sentence
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding, Location
from drygpu.protocol.site import Site

_KIND = "dtype-mismatch"
_HALF = re.compile(r"Half|BFloat16|b?float16")
_SINGLE = re.compile(r"(?<![A-Za-z])(Float(Tensor)?|float|float32|torch\.float32)\b|CUDAFloatType")
_DTYPE = re.compile(r"torch\.(?:cuda\.)?(half|float|b?float\d+|Half|Float)(?:Tensor)?")
_LARGEST_HALF = 65504
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}


def explain(failure: Failure) -> Finding | None:
    headline = failure.headline
    if re.search(r"Attempting to unscale FP16 gradients|unscale_cuda.* not implemented for 'BFloat16'", headline):
        return _scaler(failure)
    if "Half without overflow" in headline and failure.snapshot.device is not None:
        return _overflow(failure)
    names_both = _HALF.search(headline) and _SINGLE.search(headline)
    if not names_both or failure.type not in ("RuntimeError", "ValueError", "TypeError"):
        return None
    tensors = _operands(failure)
    halves = [tensor for tensor in tensors if tensor.dtype.endswith("float16")]
    singles = [tensor for tensor in tensors if tensor.dtype == "float32"]
    if tensors and not any(tensor.on_gpu for tensor in tensors):
        return None  # it fails without a GPU too
    if not (halves and singles):
        return failure.finding(
            _KIND, f"Half and single precision meet: {headline}", None, "Cast one operand with `.to(other.dtype)`."
        )
    half, single = halves[0], singles[0]
    names = [misplaced.name_of(failure, tensor) for tensor in (single, half)]
    single_name, half_name = (f"`{name}`" if name else "a tensor" for name in names)
    message = sentence(f"{single_name} is float32 but meets {half_name}, which is {half.dtype}.")
    cast = _cast_of_module(failure, half)
    if weight := family.as_weight(failure, single):
        cause, why, fix = _single_weights(failure, weight, half)
    else:
        flow = Flow(failure)
        cause, why = _single_made(flow, single), "It gets that dtype here."
        fix = (
            "Give it the dtype of what it meets (`dtype=x.dtype`), "
            "or keep the model in float32 and use `torch.autocast`."
        )
        if any(_is_under_autocast(now) for now in flow.running_nodes):
            fix = "Autocast does not cast for this operator. Cast one operand with `.to(other.dtype)`."
    related = [located(cast, "the model is cast here"), located(half.origin, f"the {half.dtype} tensor is made here")]
    return failure.finding(_KIND, f"{message} {why}", cause, fix, related[:1] if cast else related)


def _operands(failure: Failure) -> list[Value]:
    flow = Flow(failure)
    frames = failure.library_frames
    groups = [failure.operands, *(each.tensors() + (each.module.weights() if each.module else []) for each in frames)]
    values = [flow.value(node) for operand in flow.crash_operands for node in ast.walk(operand)]
    groups.append([value for value in values if value and value.is_tensor])
    mixed = (group for group in groups if len({tensor.dtype for tensor in group if "float" in tensor.dtype}) > 1)
    return next(mixed, groups[-1])


def _cast_of_module(failure: Failure, tensor: Value) -> Site | None:
    weight = family.as_weight(failure, tensor)
    moves = [move for module in (family.modules_above(weight) if weight else ()) for move in module.history.moves]
    casts = [move for move in moves if move.dtype == tensor.dtype]
    return max(casts, key=lambda move: move.clock).site if casts else None


def _single_weights(failure: Failure, weight: Value, half: Value) -> tuple[Location | None, str, str]:
    """A float32 layer got half-precision input."""
    flow, links = Flow(failure), family.lineage(weight)
    if site := _cast_of_module(failure, weight):
        why = "The layer is cast to float32 here, and its input is not."
        return located(site), why, "Cast the layer's input too, and its output back."
    for module, name in links:
        casts = [move for move in module.history.moves if move.dtype == half.dtype]
        entry = module.history.assigned.get(name)
        if casts and entry and entry.clock > casts[-1].clock:
            why = "It was put into the model after the model was cast."
            return located(entry.site), why, f"Cast the new part to {half.dtype} too."
    for hold in family.plain_holds(family.root(weight)):
        why = "It is not registered, so casting the model misses it."
        return hold.assignment(failure), why, "Hold it in an nn.ModuleList or nn.ModuleDict."
    for node in flow.upstream(failure.sources.at(half.origin)):
        if _cast_to(node) == half.dtype and not ((held := flow.value(syntax.receiver(node))) and held.is_module):
            why = "The input is cast here, and the layer is not."
            return syntax.where(node), why, "Drop the cast and use `torch.autocast`, or cast the layer too."
    passed = [node for node in flow.crash_operands if not (held := flow.value(node)) or not held.is_module]
    lowered = next(filter(_is_under_autocast, flow.upstream(*passed, failure.sources.at(half.origin))), None)
    cause = syntax.where(lowered) if lowered else failure.crash
    fix = "Call the layer inside the same `torch.autocast` block, or pass it `.float()` of its input."
    return cause, "Outside autocast, nothing casts a half-precision result for a float32 layer.", fix


def _is_under_autocast(node: ast.AST) -> bool:
    blocks = (above for above in syntax.ancestors(node) if isinstance(above, ast.With | ast.FunctionDef))
    heads = [
        head for block in blocks for head in (block.items if isinstance(block, ast.With) else block.decorator_list)
    ]
    calls = (each for head in heads for each in ast.walk(head) if syntax.called(each) == "autocast")
    return any("False" not in ast.unparse(call) for call in calls)


def _cast_to(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    if syntax.receiver(node) and syntax.called(node) in _CASTS:
        return _CASTS[syntax.called(node)]
    for argument in syntax.arguments(node):
        if match := _DTYPE.fullmatch(syntax.imported(argument)):
            return _CASTS.get(match[1].lower(), match[1])
    return None


def _single_made(flow: Flow, tensor: Value) -> Location | None:
    """The nearest line that made or cast a float32 tensor on the way to this one."""
    failure = flow.failure
    for alias in family.aliases(failure, tensor):
        for hold in family.plain_holds(alias):
            return hold.assignment(failure)
    made = failure.sources.at(tensor.origin)
    if made is not None and not spellings.is_move(made, flow) and not syntax.called(made).endswith("_like"):
        for node in flow.upstream(made, through=lambda each: each is made or _may_pass_on_float32(flow, each)):
            held = flow.value(node)
            holds = list(family.plain_holds(held)) if held and held.is_tensor and held.dtype == "float32" else []
            if holds:
                return holds[0].assignment(failure)
            is_floating = spellings.is_factory(node) and syntax.called(node) not in ("arange", "randint", "randperm")
            method_call = syntax.parent(syntax.parent(node) or node) or node  # as in `torch.zeros(3).half()`
            is_untyped = is_floating and not syntax.keyword(node, "dtype") and _cast_to(method_call) is None
            if _cast_to(node) == "float32" or is_untyped:
                return syntax.where(node)
    return located(tensor.origin)


def _may_pass_on_float32(flow: Flow, node: ast.AST) -> bool:
    """Not a tensor of another dtype, nor a layer with weights, whose result has their dtype or autocast's."""
    held = flow.value(node)
    if held and held.is_tensor:
        return held.dtype == "float32"
    layer = flow.value(node.func) if isinstance(node, ast.Call) else None
    return not (layer and layer.is_module and not layer.users and any(layer.state()))


def _overflow(failure: Failure) -> Finding:
    flow = Flow(failure)
    numbers = (node for node in flow.upstream(flow.crash) if isinstance(syntax.literal(node), int | float))
    huge = next((syntax.where(node) for node in numbers if abs(syntax.literal(node)) > _LARGEST_HALF), None)
    message = f"A number beyond {_LARGEST_HALF} is written into a float16 tensor, which is CUDA autocast's default."
    return failure.finding(
        _KIND, message, huge or failure.crash, "Take the limit from the tensor: `torch.finfo(x.dtype).min`."
    )


def _scaler(failure: Failure) -> Finding:
    frame = failure.library_frame("grad_scaler.py", "_unscale_grads_")
    weight = frame and frame.locals.get("param")
    site = weight and (_cast_of_module(failure, weight) or weight.origin)
    name = "a parameter is not"
    if weight and family.registrar(weight):
        name = f"`{family.dotted(weight, failure)}` is {weight.dtype}"
    message = f"GradScaler needs float32 parameters, and {name}."
    fix = "Keep the trained parameters in float32 and let `torch.autocast` lower the precision, or drop the scaler."
    return failure.finding(_KIND, message, located(site or None), fix)
