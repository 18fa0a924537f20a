"""The operators that differ from the rule "a hollow argument gives a result with a shape and no values"."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from drygpu.machine import core, unsupported, values
from drygpu.machine.kernels.registry import SUBSTITUTES
from drygpu.machine.rules import asserts, schema
from drygpu.machine.rules.call import Call, Refusal, family, refusal
from drygpu.machine.rules.dtypes import MASKS


class Trait(enum.IntFlag):
    """How an operator differs from that rule. The numbers are those of `Trait` in csrc/shapes.cpp."""

    CHOOSES = 1  # it returns indices or counts beside floating numbers, so it runs on stand-ins where that is cheap
    COUNTS = 2  # of a hollow tensor it gives 0 or False, so that `isnan().any()` finds nothing
    FINDS_INFINITIES = 4  # it looks for infinities, and must find none among made-up values
    INDEXES = 8  # real indices are checked even when nothing is computed
    REWRITTEN = 16  # its shape depends on a real mask, and it is called again with indices
    OWN_SHAPES = 32  # it has no meta kernel, so its substitute is run on meta tensors, or a table says it


# The argument that holds the indices, the one that they point into, and the dimension or the argument that names it.
_INDICES: dict[str, tuple[str, str, int | str]] = {
    **dict.fromkeys(
        "gather index_add index_copy index_fill index_reduce index_select scatter scatter_add scatter_reduce".split(),
        ("index", "self", "dim"),
    ),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), ("indices", "weight", 0)),
    "nll_loss_forward": ("target", "self", -1),
    "nll_loss2d_forward": ("target", "self", 1),
}
_ADVANCED_INDEXING = ("index", "_index_put_impl")

# Operators that lack a meta kernel, and the argument whose shape their result has.
_SHAPED_LIKE = {
    **dict.fromkeys(("_logcumsumexp", "_masked_softmax", "_sample_dirichlet", "_standard_gamma_grad"), "self"),
    **dict.fromkeys(("multi_margin_loss_backward", "multilabel_margin_loss_backward"), "self"),
    "_ctc_loss_backward": "log_probs",
    "_masked_softmax_backward": "output",
}

_FAMILIES = {
    Trait.CHOOSES: ("topk", "sort", "kthvalue", "mode", "max", "min", "median", "nanmedian", "histc"),
    Trait.COUNTS: ("any", "count_nonzero", "sum"),
    Trait.FINDS_INFINITIES: ("_amp_foreach_non_finite_check_and_unscale",),
    Trait.INDEXES: (*_INDICES, *_ADVANCED_INDEXING),
}
_WITHOUT_INDICES = ("max", "min", "median", "nanmedian")  # these overloads give one number
_COMPOSITES_THAT_COMPUTE = ("copy_", "convolution", "_convolution", "convolution_backward")
_READ_NO_VALUES = ("empty", "empty_strided", "set", "is_set_to")

# The CPU's words for a size or a range that an argument's values must meet.
_ABOUT_VALUES = re.compile(
    r"not positive-definite|singular|failed to converge|non-negative|must be (positive|sorted)|Class values must be"
    r"|expects all elements|can not be negative|Expected .* [<>]=? 0|should be between"
)


def install() -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # it makes nested tensors, which cannot be hollow
    for name, entry in schema.table().items():
        if (entry.has("CPU") or name in _COMPOSITES_THAT_COMPUTE) and family(name) not in _READ_NO_VALUES:
            core.native.gate_on_cpu(f"aten::{name}".encode())


@core.answers("traits")
def _traits(op: str) -> int:
    name = op.removeprefix("aten::")
    traits: int = sum(trait for trait, families in _FAMILIES.items() if family(op) in families)
    if name in _WITHOUT_INDICES:
        return 0
    if name in ("index.Tensor", "masked_select"):
        traits |= Trait.REWRITTEN
    if (name in SUBSTITUTES or family(op) in _SHAPED_LIKE) and not _has_meta_kernel(op):
        traits |= Trait.OWN_SHAPES
    return int(traits)


def _has_meta_kernel(op: str) -> bool:
    keys = ("Meta", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for key in keys)


@core.answers("shapes")
def _own_shapes(op: str, given: Sequence[Any]) -> tuple[Any, ...]:
    if like := _SHAPED_LIKE.get(family(op)):
        return (torch.empty_like(Call(op, given)[like]),)
    pairs = list(zip(schema.schema_of(op).arguments, given, strict=True))
    function = SUBSTITUTES[op.removeprefix("aten::")].function
    with torch.device("meta"):
        results = function(
            *(value for argument, value in pairs if not argument.kwarg_only),
            **{argument.name: value for argument, value in pairs if argument.kwarg_only},
        )
    return results if isinstance(results, tuple) else (results,)


@core.answers("rewrite")
def _with_indices_for_masks(op: str, given: Sequence[Any]) -> torch.Tensor | None:
    source, selection = given
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if op == "aten::masked_select":
            source, mask = torch.broadcast_tensors(source, selection)
            selection = [mask]
        if not any(each is not None and each.dtype in MASKS for each in selection):
            return None
        indices: list[torch.Tensor | None] = []
        for each in selection:
            if each is None or each.dtype not in MASKS:
                indices.append(each)
            elif each.dim() and each.shape == source.shape[len(indices) :][: each.dim()]:
                indices += each.nonzero().unbind(1)
            else:
                return None  # the kernel says what is wrong
        return torch.ops.aten.index.Tensor(source, indices)


@core.answers("with_sparse")
def _with_sparse(op: str, given: Sequence[Any]) -> torch.Tensor | None:
    """The calls of sparse gradients and graphs in which a hollow tensor meets a sparse one. None for any other."""
    call = Call(op, given)
    if call["self"] is None or (call["self"].layout != torch.strided and call.family != "mm"):
        return None
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if call.name == "add_.Tensor" and call["self"].shape == call["other"].shape:
            return call["self"]
        if call.name == "sparse_mask" and call["self"].shape == call["mask"].shape:
            result = call["mask"].to(call["self"].dtype, copy=True)
            values.make_up(result._values() if result.is_sparse else result.values())
            return result
        left, right = (call["mat1"], call["mat2"]) if call.name == "addmm" else (call["self"], call["mat2"])
        if call.name in ("mm", "addmm") and left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0]:
            result = torch.empty(left.shape[0], right.shape[1], dtype=right.dtype, device=right.device)
            values.make_up(result)
            return result
    return None


@core.answers("check_indices")
def _check_indices(op: str, given: Sequence[Any]) -> Refusal | None:
    """Refuse an index that is out of range, with the CPU's message. The rules turn that into a device-side assert."""
    call = Call(op, given)
    if call.family in _ADVANCED_INDEXING:
        dim = 0
        for index in call["indices"]:
            is_mask = index is not None and index.dtype in MASKS
            if index is not None and not is_mask:
                size = call["self"].shape[dim]
                if (wrong := _outside(index, -size, size)) is not None:
                    return _out_of_bounds(wrong, dim, size)
            dim += index.dim() if is_mask else 1
        return None
    index, source, dim_or_name = _INDICES[call.family]
    dim = call[dim_or_name] if isinstance(dim_or_name, str) else dim_or_name
    size = call[source].shape[dim] if call[source].dim() else 1
    wrong = _outside(call[index], -size if call.family == "index_fill" else 0, size, call["ignore_index"])
    if wrong is None:
        return None
    if index == "target":
        return refusal(f"Target {wrong} is out of bounds.", "IndexError")
    return _out_of_bounds(wrong, dim, size)


def _out_of_bounds(index: int, dim: int, size: int) -> Refusal:
    return refusal(f"index {index} is out of bounds for dimension {dim} with size {size}", "IndexError")


def _outside(indices: torch.Tensor, low: int, high: int, ignored: int | None = None) -> int | None:
    known = values.real(indices)
    if known is None:
        return None
    for dim, stride in enumerate(known.stride()):  # an expanded index repeats itself
        known = known if stride or not known.numel() else known.narrow(dim, 0, 1)
    known = known if ignored is None else known[known != ignored]
    extremes = map(int, known.aminmax()) if known.numel() else ()
    return next((value for value in extremes if not low <= value < high), None)


@core.answers("rests_on_values")
def _rests_on_values(op: str, message: str, has_real_integers: bool) -> bool:
    """Whether a kernel's error may be due to made-up values. Such an error must not reach the program."""
    if asserts.is_about_indices(op):
        return not has_real_integers and asserts.is_about_values(op, message)
    return asserts.is_about_values(op, message) or bool(_ABOUT_VALUES.search(message))


@core.answers("needs_values")
def _needs_values(op: str) -> NoReturn:
    unsupported.refuse(
        f"{op} under --shapes-only, because the shape of its result depends on values that were not computed",
        "Check this part at a smaller size, without --shapes-only.",
    )


@core.answers("no_address_space")
def _no_address_space(size: int) -> NoReturn:
    unsupported.refuse(
        f"a hollow tensor of {size} bytes, because the system refuses the addresses for it",
        "They cost no memory. Lift `ulimit -v` and `ulimit -d`, and do not set vm.overcommit_memory to 2.",
    )
