"""Collectives that pass no gradient back. The core marks their results, and the loss shows whether one went into it.

The autograd graph then shows whether the program makes up for the missing gradient.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from drygpu.machine import core
from drygpu.machine.nccl import link, pending
from drygpu.machine.nccl.collectives import Plan
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import fingerprint
from drygpu.protocol.observations import CutGradient
from drygpu.protocol.site import CallStack, Site

_CALLS = 4  # the most that are followed from one place: marks slow operators down, and later steps are like the first
_COPIES = ("Clone", "ToCopy", "View", "UnsafeView", "Unsqueeze", "Squeeze", "Alias", "Transpose", "Permute", "T")
_SUMS = (*_COPIES, "Add", "Sub", "Neg", "Sum", "Mean", "Stack")
_WITHOUT_GRADIENT = ("WarnNotImplemented", "Error")  # torch puts such a node on a collective's result

Node = Any
NodeId = tuple[str, int]  # the node itself would keep its graph's memory


class Cut(NamedTuple):
    key: tuple[tuple[Site, ...], int]
    site: CallStack
    call: str
    members: tuple[int, ...]
    sources: tuple[NodeId, ...]  # the node that made the input, and those of what it is a mere copy of
    one_number: bool


_calls: collections.Counter[tuple[Site, ...]] = collections.Counter()
_cuts: dict[int, Cut] = {}  # since the last backward pass, by token
_tokens = itertools.count(1)


def forget() -> None:
    _calls.clear()
    _drop_cuts()


def see_collective(plan: Plan, members: tuple[int, ...], stack: Stack) -> None:
    needs = [each for each in plan.inputs if each.grad_fn is not None] if torch.is_grad_enabled() else ()
    if not needs or not plan.outputs or len(members) < 2 or not stack.from_python or not stack.user:
        return
    if plan.call == "all_reduce" and plan.signature.reduction != "SUM":
        return  # for an average, torch's fallback of passing the gradient on is right wherever ranks use it alike
    _calls[stack.lines] += 1
    if _calls[stack.lines] <= _CALLS:
        sources = tuple(map(_identity, _copied_from(needs[0].grad_fn)))
        token, key = next(_tokens), (stack.lines, _calls[stack.lines])
        _cuts[token] = Cut(key, stack.site(values=False), plan.call, members, sources, needs[0].numel() == 1)
        for output in plan.outputs:
            core.native.mark_cut(output._cdata, token)


def before_backward(losses: Sequence[Any]) -> None:
    if not _cuts:
        return
    with pending.on_host():
        for loss in losses:
            if isinstance(loss, torch.Tensor) and loss.grad_fn and (cut := _cuts.get(_token(loss))):
                _review(loss, cut)
    _drop_cuts()


def _drop_cuts() -> None:
    _cuts.clear()
    core.native.drop_cuts_before(next(_tokens))


def _token(tensor: torch.Tensor) -> int:
    return core.native.cut_mark(tensor._cdata)


def _review(loss: torch.Tensor, cut: Cut) -> None:
    users = _users(loss.grad_fn, cut.sources)
    own = [node for node in users if _identity(node) in cut.sources]
    size = len(cut.members)
    if any(_token(node.variable) for node in users if _kind(node) == "AccumulateGrad"):
        return  # the result was made a leaf, so the program sends its gradient back itself
    if any(isinstance(user, torch.autograd.function.BackwardCFunction) for node in own for user in users[node]):
        return  # a custom Function has the tensor, and may do that too
    scales = [node for node in users if _is_of_one_number(node)] + [user for node in own for user in users[node]]
    if own and any(_kind(node) == "Mul" and _factor(node) == size for node in scales):
        return  # the loss or the tensor is multiplied by the number of ranks, which undoes DDP's average
    if cut.call == "all_reduce":
        if not any(_identity(node) == cut.sources[0] for node in own):
            return  # it works in place, so the result was detached
        if cut.one_number and all(_only_adds(node, size) for node in _between(users, own)):
            return  # a loss summed over the ranks has the gradient of each rank's own
    facts = (cut.call, cut.members, cut.site, Stack().site(values=False), bool(own), fingerprint.of(loss))
    link.current().note(CutGradient(cut.key, *facts))


def _users(root: Node, sources: Sequence[NodeId]) -> dict[Node, list[Node]]:
    """The nodes that get a gradient, down to the sources, each with those that give it one."""
    users: dict[Node, list[Node]] = {root: []}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if _identity(node) in sources or _kind(node) in _WITHOUT_GRADIENT:
            continue
        for below, _ in node.next_functions:
            if below is not None:
                if below not in users:
                    waiting.append(below)
                users.setdefault(below, []).append(node)
    return users


def _between(users: dict[Node, list[Node]], sources: list[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(sources)
    while waiting:
        fresh = set(users[waiting.pop()]) - found
        found |= fresh
        waiting += fresh
    return found


def _copied_from(node: Node) -> Iterator[Node]:
    while node is not None:
        yield node
        node = node.next_functions[0][0] if _kind(node) in _COPIES else None


def _identity(node: Node) -> NodeId:
    return node.name(), node._sequence_nr()


def _kind(node: Node) -> str:
    return node.name().rpartition("::")[2].partition("Backward")[0]


def _is_of_one_number(node: Node) -> bool:
    return _kind(node) == "Mul" and all(
        not each.is_nested_tensor and math.prod(each.shape) == 1 for each in node._input_metadata
    )


def _factor(node: Node) -> float | None:
    """The Python number that a node's operator multiplied by. Dividing by a number counts too."""
    if _kind(node) not in ("Mul", "Div") or any(below for below, _ in node.next_functions[1:]):
        return None
    if getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", None):
        return None  # reading it would run the program's hook, or a checkpoint's forward pass
    other = node._saved_other
    if isinstance(other, torch.Tensor) and (other.dim() or not other.is_cpu or other.is_complex()):
        return None
    number = float(other.real)
    return number if _kind(node) == "Mul" else 1 / number if number else None


def _only_adds(node: Node, size: int) -> bool:
    """Weights of terms and a scaler's factor change nothing here. Dividing by the ranks or by a count does."""
    factor = _factor(node)
    if factor is not None:
        return abs(factor * size - 1) > 1e-6
    return _kind(node) in _SUMS or (_kind(node) == "Mul" and node.next_functions[-1][0] is None)
