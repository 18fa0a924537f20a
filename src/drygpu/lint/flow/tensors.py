"""Tensor operations: where the result lies, and which operands have to share a device."""

from __future__ import annotations

import ast

from drygpu.idioms import FACTORIES, FACTORIES_FROM_DATA, FACTORIES_FROM_SIZES, LIKE_FACTORIES, MOVES, NEW_METHODS
from drygpu.lint.flow.definitions import External
from drygpu.lint.flow.devices import CURRENT, as_device, default_device, settle
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.names import refine
from drygpu.lint.flow.placed import CPU, GUESS, PLACED, SURE, Device, Origin, Tensor, tensors_in, varies_in
from drygpu.lint.flow.values import NONE, TRUE, UNKNOWN, Const, Sequence, Unknown, Value, constant, is_none
from drygpu.lint.source import SourceNode, last_name


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operators by what they do with devices and shapes. A CPU tensor with no dimensions may take part in the first set.
ELEMENTWISE = _words(
    """abs add addcdiv addcmul atan2 ceil clamp clamp_max clamp_min clip cos cumprod cumsum div dropout elu eq erf exp
    expm1 floor fmod ge gelu gt isfinite isinf isnan le leaky_relu lerp log log10 log1p log2 log_softmax logical_and
    logical_not logical_or lt maximum minimum mul nan_to_num ne neg normalize pow reciprocal relu remainder round rsqrt
    sigmoid sign silu sin softmax softplus sqrt square sub tanh where masked_fill bernoulli acos asin atan cosh sinh tan
    exp2 logsigmoid mish hardswish hardtanh relu6 selu floor_divide true_divide logaddexp hypot xlogy fmax fmin isclose
    bitwise_and bitwise_or bitwise_not logical_xor log_prob"""
)
COMBINING = _words(
    """matmul mm bmm mv dot addmm baddbmm einsum linear conv1d conv2d conv3d outer tensordot
    cat concat concatenate stack hstack vstack gather scatter scatter_add index_select index_add index_fill
    index_copy masked_select masked_scatter embedding conv_transpose1d conv_transpose2d grid_sample cdist
    cosine_similarity scaled_dot_product_attention layer_norm kron cross pairwise_distance take_along_dim
    group_norm batch_norm searchsorted bucketize"""
)
LOSSES = _words(
    """cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits margin_ranking_loss cosine_embedding_loss triplet_margin_loss"""
)
RESHAPING = _words(
    """view reshape expand repeat flatten unflatten t transpose permute movedim view_as expand_as reshape_as tile flip
    roll triu tril narrow unfold repeat_interleave pad interpolate diag one_hot multinomial nonzero unique topk sort
    argsort avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool2d broadcast_to bincount histc diagonal
    diag_embed rot90 pixel_shuffle adaptive_max_pool1d affine_grid fft ifft rfft irfft fft2 ifft2 inverse inv
    pad_sequence pack_padded_sequence pad_packed_sequence"""
)
REDUCING = _words("sum mean max min amax amin argmax argmin prod std var norm any all logsumexp median squeeze trace")
_UNCHANGED = _words(
    "contiguous clone detach requires_grad normal uniform zero fill copy pin_memory share_memory sample rsample"
)
_SPLITTING = _words("chunk split unbind tensor_split")
_INDICES = _words("one_hot argmax argmin argsort nonzero multinomial searchsorted bucketize")
_SAME_DTYPE = (
    _UNCHANGED | _SPLITTING | (RESHAPING - {"view", "topk", "sort"} - _INDICES) | _words("unsqueeze squeeze cat stack")
)
_CASTS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_CASTS |= {"short": "int16", "byte": "uint8", "char": "int8", "bool": "bool", "bfloat16": "bfloat16"}
INTEGERS = _words("int8 uint8 int16 int32 int64")
_DTYPES = INTEGERS | _words("float16 float32 float64 bfloat16 bool uint16 uint32 uint64")
_TENSOR_ONLY_METHODS = _words("size dim view unsqueeze permute contiguous masked_fill numel") | NEW_METHODS
METHODS = ELEMENTWISE | COMBINING | RESHAPING | REDUCING | _UNCHANGED | _SPLITTING | {"unsqueeze"}


def dtype_of(value: Value | None) -> str | None:
    if isinstance(value, External) and value.name.startswith("torch."):
        name = value.name.removeprefix("torch.").removeprefix("cuda.").removesuffix("Tensor").lower()
        return name if name in _DTYPES else _CASTS.get(name)
    return None


def meet(it: Interpreter, operands: list[Tensor], site: SourceNode, *, scalars_pass: bool = True) -> Tensor:
    """The result of an operation on `operands`, which must be on one device."""
    lead = operands[0]
    if len(operands) == 1:
        return Tensor(lead.device, lead.dims, lead.origin, None, None, lead.graph, lead.varies, lead.evidence, site)
    sure = [tensor for tensor in operands if tensor.evidence > GUESS] or operands
    on_gpu = [tensor for tensor in sure if tensor.on_gpu]
    lead = next((tensor for tensor in on_gpu if tensor.comes_from("layer", "weight")), (on_gpu or sure)[0])
    device = lead.device
    if on_gpu and lead.device:
        for tensor in sure:
            exempt = tensor.device == CPU and scalars_pass and not tensor.dims
            if tensor.device and tensor.device.differs_from(lead.device) and not exempt:
                it.mismatch(site, tensor, lead)
                if tensor.device == CPU and tensor.comes_from("move"):
                    device = None  # the program may mean to go on with the CPU
    elif any(tensor.device != device for tensor in operands):
        device = None
    graph, dims, varies = lead.graph, 0, None
    for tensor in operands:
        graph = graph | tensor.graph if tensor.graph else graph
        dims, varies = max(dims, tensor.dims), varies or tensor.varies
    evidence = SURE if lead.evidence > GUESS else GUESS
    return Tensor(device, dims, lead.origin, None, None, graph, varies, evidence, site)


def arithmetic(it: Interpreter, operator: ast.AST, left: Value, right: Value, site: SourceNode) -> Tensor:
    operands = [value for value in (left, right) if isinstance(value, Tensor)]
    if isinstance(operator, ast.MatMult):
        result = meet(it, operands, site, scalars_pass=False)
        it.tell_call(Call("torch.matmul", site, [left, right], result=result))
        result.dims = min(result.dims, 1)
        return result
    result = meet(it, operands, site)
    other = right if left is operands[0] else left
    if len(operands) == 1:
        result.varies = result.varies or other.varies
        if result.device == CPU and not result.dims and not isinstance(other, Const):
            result.device = None  # the other operand may be a GPU tensor
    whole = all(
        value.dtype in INTEGERS if isinstance(value, Tensor) else type(constant(value)) is int
        for value in (left, right)
    )
    is_scaled = isinstance(other, Const) and isinstance(operator, ast.operator) and "float" in (operands[0].dtype or "")
    if is_scaled or (whole and isinstance(operator, (ast.Add, ast.Sub, ast.Mult))):
        result.dtype, result.typed_at = operands[0].dtype, operands[0].typed_at
    if any(tensor.marked("gathered") for tensor in operands) or all(tensor.marked("scalar") for tensor in operands):
        result.mark = next(tensor.mark for tensor in operands if tensor.marked("gathered") or tensor.marked("scalar"))
    return result


def operate(it: Interpreter, name: str, call: Call, values: list[Value]) -> Value:
    """`torch.name(*values)`, which is also `values[0].name(...)` and `F.name(...)`."""
    if name in ("max", "min") and len(values) == 2 and isinstance(values[1], Tensor):
        name = "maximum"
    several = name in ELEMENTWISE or name in COMBINING or name in LOSSES
    operands = tensors_in(*values, *call.kwargs.values()) if several else tensors_in(*values[:1])
    if not operands:
        return Tensor(dims=int(name in RESHAPING), site=call.site)
    first = operands[0]
    if name in COMBINING or name in LOSSES:  # these take only tensors, so each operand is one
        operands = [tensor.but(evidence=SURE) if tensor.evidence == GUESS else tensor for tensor in operands]
    elif first.evidence == GUESS and first is values[0]:
        operands[0] = first.but(evidence=SURE)
    result = meet(it, operands, call.site, scalars_pass=name in ELEMENTWISE)
    result.evidence = SURE
    if name in ELEMENTWISE and result.device == CPU and not result.dims and UNKNOWN in values:
        result.device = None
    if name in _SAME_DTYPE or (name == "view" and not any(map(dtype_of, values))):
        if all(tensor.dtype == first.dtype for tensor in operands):
            result.dtype, result.typed_at = first.dtype, first.typed_at
    elif name in _INDICES:
        result.dtype, result.typed_at = "int64", call.site
    if name in _INDICES or name == "detach":
        result.graph = frozenset()
    if name in LOSSES or name == "dot":
        result.dims = 0
        if "reduction" not in call.kwargs:
            result.mark = ("scalar", call.site)
    elif name in REDUCING:
        keeps = constant(call.kwargs.get("keepdim")) is True
        axis = call.kwargs.get("dim") or (values[1] if len(values) == 2 else None)
        position = constant(axis)  # dimension 1 exists only if there are two
        least = max(first.dims, position + 1 if position >= 0 else 0) if type(position) is int else 0
        if axis is None and len(values) == 1 and name != "squeeze":
            result.mark = ("scalar", call.site)
        result.dims = 1 if keeps else max(least - 1, 0)
    elif name == "unsqueeze":
        result.dims += 1
    elif name in ("t", "transpose", "permute"):
        result.dims = max(result.dims, 1)
        if first.dims > 1 and not first.marked("strided"):
            result.mark = ("strided", call.site)
    elif name in ("view", "reshape", "expand", "repeat"):
        result.dims = max(len(values) - 1, 1)
    elif name in RESHAPING or name in COMBINING:
        result.dims = max(result.dims, 1) if name in ("triu", "tril", "cat", "stack", "pad", "flip") else 1
    if name == "detach" or (first.marked("ragged") and name in ELEMENTWISE):
        result.mark = first.mark
    if name in _SPLITTING:
        return Sequence.of(result.but(dims=int(name != "unbind")))
    if name == "pad_packed_sequence":
        return Sequence((result, Tensor(CPU, 1)))
    if name in ("max", "min", "median", "topk", "sort", "unique"):
        result.evidence = PLACED if len(values) > 1 or call.kwargs or name == "sort" else SURE  # maybe a pair
    return result


def function(it: Interpreter, name: str, call: Call) -> Value:
    """A call of `torch.<name>`."""
    if name == "from_numpy" or (name in FACTORIES and (name != "normal" or not tensors_in(*call.values))):
        return _make(it, name, call)
    if name in LIKE_FACTORIES:
        like = call.get(0, "input")
        return _make_like(it, like if isinstance(like, Tensor) else Tensor(), call)
    if name.endswith("Tensor") and name.rpartition(".")[2][0].isupper():
        device = settle(it, CURRENT, call.site, None, None) if name.startswith("cuda.") else default_device(it)
        if call.args and isinstance(call.args[0], Tensor):
            return call.args[0].but()
        origin = Origin("factory", call.site, it.receiver)
        return Tensor(device, 1, origin, dtype_of(External(call.name)), call.site, site=call.site)
    name = name.rpartition(".")[2]
    return operate(it, name, call, call.args) if name in METHODS or name in LOSSES else UNKNOWN


def method(it: Interpreter, tensor: Tensor, name: str, call: Call) -> Value:
    if tensor.evidence < SURE and name in _TENSOR_ONLY_METHODS:
        tensor = tensor.but(evidence=SURE)
        refine(it, call.subject.node, tensor)
    if name in (*MOVES, "type", "type_as"):
        return move(it, tensor, name, call)
    if name in _CASTS:
        graph = tensor.graph if "float" in _CASTS[name] else frozenset()
        return tensor.but(dtype=_CASTS[name], typed_at=call.site, graph=graph, site=call.site)
    if name in NEW_METHODS:
        return _make_like(it, tensor.but(dims=int(name != "new_tensor" and _has_size(call.get(0)))), call)
    if name in ("item", "tolist", "numpy"):
        return Unknown(tensor.varies)  # a new object, so that a rule can recognise it later
    if name == "requires_grad_" and constant(call.get(0) or TRUE) is True:
        tensor.mark = ("leaf", call.site)
    if name == "get_device":
        return tensor.device or UNKNOWN
    if name in ("items", "values", "get", "pop") and tensor.evidence < SURE:  # a batch
        part = tensor.but(dims=0, dtype=None, evidence=SURE if tensor.comes_from("loader") else tensor.evidence)
        return part if name in ("get", "pop") else Sequence.of(part, keyed=name == "items")
    plain = name.removesuffix("_")
    if plain not in METHODS or (tensor.evidence < SURE and name in ("copy", "split", "sort")):
        return UNKNOWN
    result = operate(it, plain, call, [tensor, *call.args])
    if plain == name:
        return result
    if plain in ("copy", "fill"):
        tensor.varies = varies_in(call.values) or tensor.varies
    return tensor


def destination(it: Interpreter, name: str, call: Call) -> tuple[bool, Device | None, ast.expr | None]:
    """Whether a call such as `.to()` may change the device, the new device if it is known, and how it is written."""
    if name == "cpu":
        return True, CPU, None
    value, node = call.get(0, "device"), call.node_of(0, "device")
    if name == "cuda":
        if is_none(value) or (value is UNKNOWN and node is None):
            return True, CURRENT, None
        device = as_device(it, value, node)
        return True, device if device and device.is_gpu else Device("cuda"), node
    if name == "type" and isinstance(value, External) and value.name.endswith("Tensor"):
        return True, CURRENT if ".cuda." in value.name else CPU, None
    is_dtype = dtype_of(value) or ("dtype" in last_name(node).lower() and name != "type")
    if is_none(value) or is_dtype or (isinstance(node, ast.Attribute) and node.attr == "dtype"):
        return False, None, None
    sure = name == "to" and (len(call.args) > 1 or "device" in call.kwargs or "non_blocking" in call.kwargs)
    return True, as_device(it, value, node, sure=sure and node is not None), node


def cast_in(call: Call) -> str | None:
    return next(filter(None, map(dtype_of, call.values)), None)


def move(it: Interpreter, tensor: Tensor, name: str, call: Call) -> Tensor:
    moves, device, written = destination(it, name, call)
    result = tensor.but(site=call.site)
    casts = len(call.args) > 1 or "dtype" in call.kwargs or isinstance(call.get(0), Tensor) or device is None
    if casts:
        result.dtype, result.typed_at = cast_in(call), call.site
    if moves:
        result.device = device and settle(it, device, call.site, tensor, written)
        result.origin = _borrowed_origin(it, result.device, written) or Origin("move", call.site)
        result.evidence = max(result.evidence, PLACED)
        if tensor.marked("leaf") and tensor.device == CPU and result.on_gpu:
            result.mark = ("copy of a leaf", call.site)
        if device == CPU and tensor.on_gpu and constant(call.kwargs.get("non_blocking")):
            result.mark = ("in flight", call.site)
            it.tell("copy_started", call.site)
    elif call.get(0, "device") is NONE:
        result.origin = Origin("none", call.site)
    return result


def _borrowed_origin(it: Interpreter, device: Device | None, written: ast.expr | None) -> Origin | None:
    """What goes to `other.device` is on the CPU for the same reason as `other`."""
    if device == CPU and isinstance(written, ast.Attribute) and written.attr == "device":
        return getattr(it.evaluate(written.value), "origin", None)
    return None


def index(it: Interpreter, tensor: Tensor, key: Value, node: ast.Subscript) -> Value:
    site = it.site(node)
    is_batch = tensor.evidence == PLACED and tensor.comes_from("loader")
    if is_batch and not isinstance(node.slice, ast.Slice):
        return tensor.but(evidence=SURE, site=site)
    if constant(key) == "loss" and (gathered := tensor.marked("gathered outputs")):
        return tensor.but(mark=("gathered", gathered))
    if isinstance(constant(key), str):
        return tensor.but(dims=0, dtype=None, evidence=GUESS if tensor.evidence == GUESS else PLACED, site=site)
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    slices = sum(isinstance(part, ast.Slice) or getattr(part, "value", 0) is None for part in parts)
    picks = sum(not isinstance(part, ast.Slice) and getattr(part, "value", 0) not in (None, ...) for part in parts)
    result = tensor.but(dims=max(tensor.dims - picks, slices), site=site, varies=tensor.varies or key.varies)
    if result.marked("strided"):
        result.mark = None
    if len(parts) > 1:
        result.evidence = SURE
    elif tensor.evidence == PLACED and picks and constant(key) != 0 and tensor.comes_from("layer"):
        result.evidence = GUESS
    for position in tensors_in(key):
        # A CPU index may pick from any tensor, and one with no dimensions is just a number.
        if position.evidence > GUESS and position.device and position.on_gpu and tensor.device:
            may_be_number = not position.dims and not _is_batch(position)
            if tensor.evidence == SURE and tensor.device.differs_from(position.device) and not may_be_number:
                stray, other = (position, tensor) if tensor.device.is_gpu else (tensor, position)
                it.mismatch(site, stray, other)
                result.device = other.device
        result.dims = max(result.dims, min(position.dims, 1))
    return result


def _is_batch(tensor: Tensor) -> bool:
    """Whether it has come straight from a move, as the inputs of a model do. Those have dimensions."""
    return tensor.comes_from("move") and tensor.site == tensor.placed_at


def _has_size(size: Value | None) -> bool:
    return size is not None and not (isinstance(size, Sequence) and size.row.exact and not size.row.items)


def _make(it: Interpreter, name: str, call: Call) -> Tensor:
    data = call.get(1 if name == "randint" and len(call.args) == 2 else 2 if name == "randint" else 0, "size", "data")
    dtype = "int64" if name in ("randint", "randperm") else None
    dims = 2 if name == "eye" else 1
    varies = varies_in(call.args)
    device = CPU if name == "from_numpy" else default_device(it)
    if name in FACTORIES_FROM_DATA:
        dims = int(isinstance(data, Sequence))
        if isinstance(data, Sequence):
            varies = varies_in(data.row.items)
        elif isinstance(data, Tensor):
            device = data.device
        elif name != "tensor" and not isinstance(data, Const):
            device = None
    elif name in FACTORIES_FROM_SIZES or name == "randint":
        dims = len(data.row.items) if isinstance(data, Sequence) and data.row.exact else 1
        if name in FACTORIES_FROM_SIZES and name != "full":
            dims, dtype = max(dims, len(call.args)) if len(call.args) > 1 else dims, "float32"
    if name.startswith("rand") and "generator" not in call.kwargs and it.world.seeded_by_rank is True:
        varies = "data"
    if "dtype" in call.kwargs or call.open or it.world.default_dtype:
        dtype = dtype_of(call.kwargs.get("dtype"))
    if "device" in call.kwargs:
        device = _requested_device(it, call, device)
    elif "out" in call.kwargs or any(keyword.arg is None for keyword in getattr(call.site.node, "keywords", ())):
        device = None
    origin = _borrowed_origin(it, device, call.node_of(None, "device")) or Origin("factory", call.site, it.receiver)
    result = Tensor(device, dims, origin, dtype, call.site, varies=varies, site=call.site)
    return result.but(mark=("leaf", call.site)) if constant(call.kwargs.get("requires_grad")) is True else result


def _make_like(it: Interpreter, like: Tensor, call: Call) -> Tensor:
    result = Tensor(like.device, like.dims, like.origin, like.dtype, like.typed_at, site=call.site)
    if "dtype" in call.kwargs or call.open:
        result.dtype, result.typed_at = dtype_of(call.kwargs.get("dtype")), call.site
    if "device" in call.kwargs:
        result.device, result.origin = _requested_device(it, call, like.device), Origin("factory", call.site)
    elif call.open:
        result.device = None
    return result


def _requested_device(it: Interpreter, call: Call, fallback: Device | None) -> Device | None:
    value, node = call.kwargs["device"], call.node_of(None, "device")
    if is_none(value):
        return None if it.alone else fallback
    device = as_device(it, value, node)
    return device and settle(it, device, call.site, None, node)
