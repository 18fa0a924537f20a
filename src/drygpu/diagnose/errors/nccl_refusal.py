"""The causes of NCCL's refusals. The rank records each one with its tensor, as it raises it."""

from __future__ import annotations

import ast
import itertools
import re

from drygpu.diagnose import duplicate_gpu, misplaced
from drygpu.diagnose.errors.invalid_ordinal import narrowings
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.reporting import located, named, sentence
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, tensor_arguments
from drygpu.findings import Finding, Location
from drygpu.protocol.observations import NcclRefusal
from drygpu.protocol.records import of

KIND = "nccl-refusal"
_STRIDING = set(
    """t T mT H mH transpose permute movedim swapaxes swapdims expand expand_as diagonal unfold as_strided real imag
    broadcast_to""".split()
)
_CUTTING = {"narrow", "select", "chunk", "split", "tensor_split", "unbind", "hsplit"}
_RESHAPING = _CUTTING | {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_ALIASES = {"int16": ("short", "ShortTensor")}
_MAX_NODES = 400  # bounds the time spent, since `_reshaped` starts a walk from each
_WIDER = {"int16": "int32", "uint16": "int32"}
# For the rules whose cause is the failing call itself.
_FIXES = {
    "missing": "Name the source rank, or use a gloo group for this.",
    "peer": "Pass the rank of a member of the group.",
    "several": "Pass one tensor, and start one process for each GPU.",
}


def explain(failure: Failure) -> Finding | None:
    own = (each.event for each in reversed(failure.records_of(NcclRefusal)) if each.pid == failure.pid)
    record = next((each for each in own if each.rule == failure.rule), None)
    if record is None:
        return None
    if record.bystander:
        refusals = (each.event for each in of(NcclRefusal, failure.run))
        record = next((each for each in refusals if each.twins and not each.bystander), record)
    rule, call = record.rule, _called(failure, record)
    made = located(record.origin, "the tensor is made here")
    if rule in ("duplicate-gpu", "bound-device"):
        return _wrong_gpu(failure, record, call)
    if rule == "cpu":
        return _on_cpu(failure, call, made)
    if rule == "dtype":
        dtype = record.dtype
        fix = (
            f"Send it as torch.{_WIDER.get(dtype, 'int64')}, or view it as torch.uint8 for a call that does not reduce."
        )
        message = f"{call} gets a tensor of {dtype}, for which NCCL has no type."
        return failure.finding(KIND, message, _typed(failure, dtype) or made or failure.crash, fix, [made])
    if rule == "contiguous":
        message = f"{call} gets a tensor that is not contiguous. gloo takes that, and NCCL does not."
        fix = "Call .contiguous() on it, and use the result afterwards: the collective writes to the copy."
        return failure.finding(KIND, message, _strided(failure, record) or made or failure.crash, fix, [made])
    if rule == "sparse":
        cause, flags = failure.crash, []
        if failure.library_frame("autograd/graph.py"):  # DDP reduces the gradient of an embedding with sparse=True
            flags = [syntax.where(node) for node in failure.sources.nodes("sparse") if _is_sparse_flag(node)]
            cause = flags[0] if len(flags) == 1 else None
        fix = "Make the tensor dense (sparse=False)."
        return failure.finding(KIND, "NCCL carries only dense tensors.", cause, fix, flags)
    if rule in ("bitwise", "reduction"):
        name = record.reduction
        use = next((node for node in _upstream(failure, every=True) if getattr(node, "attr", "") == name), None)
        fix = "For flags use MIN (all) or MAX (any). For bit masks, all_gather them and combine them locally."
        fix = fix if rule == "bitwise" else "Convert the tensor to a real floating-point dtype first."
        message = f"NCCL cannot reduce {record.dtype} with ReduceOp.{name}."
        return failure.finding(KIND, message, syntax.where(use) if use else failure.crash, fix)
    if rule == "pair":
        message = f"The buffers of {call} do not fit together: {failure.headline.rstrip('.')}."
        fix = "Make the buffers from the tensor itself, with its device, dtype and shape, one for each member."
        reshaped = record.is_view and re.search("size|[Dd]im", record.message)
        cause = _reshaped(failure, record) if reshaped else made
        return failure.finding(KIND, message, cause or failure.crash, fix, [made])
    if rule == "float8":
        message = f"{call} reduces a tensor of {record.dtype}. NCCL reduces only float8_e4m3fn and float8_e5m2, "
        message += "and only on GPUs of compute capability 9.0 or more, such as the H100."
        fix = "Reduce it as bfloat16. If the job will run on such a GPU, pass `--gpu-model H100`."
        return failure.finding(KIND, message, _typed(failure, record.dtype) or made or failure.crash, fix, [made])
    if rule == "leaf":
        message = f"{call} writes to a tensor that requires a gradient, and autograd forbids that."
        fix = "Make the buffers without requires_grad. For gradients, use torch.distributed.nn.functional.all_gather."
        return failure.finding(KIND, message, made or failure.crash, fix)
    if rule == "nan":
        message = f"{call} gets a tensor that holds NaN, and TORCH_NCCL_NAN_CHECK turns that into a device-side assert."
        fix = "Find the first NaN with torch.autograd.detect_anomaly(), or test the tensor with isfinite() first."
        return failure.finding(KIND, message, None, fix, [made])
    if rule == "mismatch":
        fix = (
            "Make the same call, with the same shape and dtype, on every rank. Without TORCH_DISTRIBUTED_DEBUG=DETAIL, "
        )
        fix += "drygpu names the line on which the ranks diverge."
        return failure.finding("collective-mismatch", failure.headline, made, fix)
    if rule == "variable":
        settings = [
            syntax.where(node) for node in failure.sources.nodes(record.call) if syntax.literal(node) == record.call
        ]
        message = f"torch cannot parse the value of {record.call}, and so cannot make an NCCL group."
        cause = settings[0] if len(settings) == 1 else None
        return failure.finding(KIND, message, cause, "Set it to 1 or 0, or leave it unset.", settings)
    return failure.finding(KIND, f"{failure.headline.rstrip('.')}.", failure.crash, _FIXES[rule])


def gloo_only(failure: Failure) -> Finding | None:
    if not re.search("monitored_barrier (is only implemented for GLOO|requires a group with a CPU)", failure.message):
        return None
    fix = "Call it on a group made with new_group(backend='gloo'), or use barrier."
    return failure.finding(KIND, "NCCL has no monitored_barrier.", failure.crash, fix)


def _on_cpu(failure: Failure, call: str, made: Location | None) -> Finding:
    message = f"{call} gets a tensor on the CPU, but NCCL carries only GPU tensors."
    fix = "Put the tensor on this rank's GPU, or give the group a CPU backend too: 'cpu:gloo,cuda:nccl'."
    cause = made or failure.crash
    if wrapper := failure.library_frame("parallel/distributed.py", "__init__"):
        message = "DistributedDataParallel wraps a model that is on the CPU, but NCCL carries only GPU tensors."
        cause, fix = failure.crash, "Move the model to this rank's GPU before wrapping it."
        tensors = wrapper.locals["module"].weights() if "module" in wrapper.locals else []
    else:
        frame = failure.library_frame("distributed_c10d.py", call)
        tensors = [tensor for value in (frame.locals.values() if frame else ()) for tensor in value.tensors()]
    tensor = next((each for each in tensors if each.device == "cpu"), None)
    if tensor and (verdict := misplaced.explain(failure, tensor, "cuda")) and verdict.cause:
        return failure.finding(KIND, f"{message} {verdict.why}", verdict.cause, verdict.fix or fix, verdict.related)
    return failure.finding(KIND, message, cause, fix, [made])


def _wrong_gpu(failure: Failure, record: NcclRefusal, call: str) -> Finding:
    choice = record.choice
    assert choice is not None
    if record.rule == "bound-device":
        message = f"The group is bound to cuda:{record.bound} by device_id=, but {call} is on {record.device}."
        message += " device_id= does not set the current GPU."
    else:
        message = f"{sentence(named(record.twins))} use the same GPU in {call}. NCCL needs one GPU for each rank."
        if int(choice.local_rank or 0) >= choice.visible > 1 or max(record.twins) >= choice.visible == 1:
            fix = "Start at most one rank for each GPU that the node has, and let each see its own."
            cause, listed = _modulo(failure)
            return failure.finding("duplicate-gpu", f"{message} This rank sees {choice.visible}.", cause, fix, listed)
    # DDP's constructor makes its own tensors, on the GPU that the model was moved to.
    wrapping = failure.library_frame("parallel/distributed.py", "__init__")
    model = wrapping.locals.get("module") if wrapping else None
    origins = (*(tensor.origin for tensor in (model.weights() if model else ())), record.origin, failure.crash_site)
    set_at = failure.snapshot.switches.get("current device", ())
    wrong = duplicate_gpu.wrong_gpu(failure.sources, call, next(filter(None, origins), None), choice, set_at)
    return failure.finding(wrong.kind, f"{message} {wrong.message}".strip(), wrong.cause, wrong.fix, wrong.related)


def _modulo(failure: Failure) -> tuple[Location | None, list[Location]]:
    """The line that folds more ranks onto fewer GPUs on the way to set_device, or the one that hides the others."""
    flow = Flow(failure)
    nodes = flow.upstream(*failure.sources.on_line(failure.switched("current device")))
    folds = [node for node in nodes if isinstance(getattr(node, "op", None), ast.Mod)]
    return syntax.sole(folds or narrowings(flow), "this may leave the ranks one GPU")


def _called(failure: Failure, record: NcclRefusal) -> str:
    frames = (frame for frame in failure.frames if frame.file.endswith("distributed_c10d.py"))
    return next((frame.function for frame in frames), record.call)


def _upstream(failure: Failure, *, every: bool = False) -> list[ast.AST]:
    """What the failing call's tensors, or `every` argument of it, are computed from."""
    node = failure.sources.at(failure.crash_site)
    calls = syntax.calls_among(syntax.header(node) if isinstance(node, ast.stmt) else filter(None, [node]))
    if not calls:
        return []
    given = syntax.arguments(calls[0]) if every else tensor_arguments(calls[0])
    # The input is the last argument. It is searched first, because the buffers before it only take after it.
    upstream = Flow(failure.sources).upstream(
        *reversed(given), through=lambda each: syntax.called(each) != "contiguous"
    )
    return list(itertools.islice(upstream, _MAX_NODES))


def _typed(failure: Failure, dtype: str) -> Location | None:
    wrapper = failure.instance("DistributedDataParallel")
    for tensor in wrapper.weights() if wrapper else ():
        if tensor.dtype == dtype and (link := family.registrar(tensor)):
            return family.assignment(*link, failure)
    words = (dtype, *_ALIASES.get(dtype, ()))
    mentions = (node for node in _upstream(failure) if (syntax.word(node) or syntax.literal(node)) in words)
    return next(map(syntax.where, mentions), None)


def _reshaped(failure: Failure, record: NcclRefusal) -> Location | None:
    """The last step that shaped a view, on its way from the line that made its memory to the failing call."""
    origin, flow = failure.sources.at(record.origin), Flow(failure.sources)
    views = (node for node in _upstream(failure) if syntax.called(node) in _RESHAPING or _is_slice(node))
    return next((syntax.where(node) for node in views if origin and origin in flow.upstream(node)), None)


def _is_slice(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and any(isinstance(part, ast.Slice) for part in ast.walk(node.slice))


def _strided(failure: Failure, record: NcclRefusal) -> Location | None:
    """The view that has the strides. If an operator returned them itself, the line that keeps its result."""
    nodes = _upstream(failure)
    origin = failure.sources.at(record.origin)
    for node in nodes:
        if _makes_strides(node) and not _is_consumed(node, origin):
            return syntax.where(node)
    if origin is None or not isinstance(unpacked := syntax.statement_of(origin), ast.Assign):
        return None
    tuples = (target for target in unpacked.targets if isinstance(target, ast.Tuple))
    names = {name.id for target in tuples for name in target.elts if isinstance(name, ast.Name)}
    uses = (node for node in nodes if getattr(node, "id", None) in names)
    kept = (node for node in uses if getattr(syntax.statement_of(node), "value", None) is node)
    return next((syntax.where(node) for node in kept if syntax.file_of(node) == syntax.file_of(origin)), None)


def _makes_strides(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Tuple) or getattr(node.slice, "step", None) is not None
    if syntax.called(node) in _CUTTING and isinstance(node, ast.Call):
        return len(node.args) + len(node.keywords) > 1 or syntax.called(node) == "unbind"
    return (syntax.called(node) or getattr(node, "attr", "")) in _STRIDING


def _is_consumed(view: ast.AST, origin: ast.AST | None) -> bool:
    """A view that went into a product or a decomposition has no say in the strides of its result."""
    if origin is None:
        return False
    dense = syntax.called(origin) in ("eigh", "eig", "svd", "qr", "inv", "inverse", "cholesky", "solve", "matmul", "mm")
    dense = dense or isinstance(getattr(origin, "op", None), ast.MatMult)
    product = isinstance(getattr(syntax.parent(view), "op", None), ast.MatMult)
    comes_first = syntax.file_of(view) == syntax.file_of(origin) and syntax.first_line(view) <= syntax.first_line(
        origin
    )
    return product or (dense and comes_first and origin not in ast.walk(view))


def _is_sparse_flag(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and node.arg == "sparse" and syntax.literal(node.value) is True
