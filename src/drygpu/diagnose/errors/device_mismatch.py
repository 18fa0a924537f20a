"""Two tensors met on different devices. Each is traced back, and the one with the gravest reason is blamed."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from drygpu.diagnose import misplaced
from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import advice, family
from drygpu.diagnose.misplaced.verdict import CHOICE, DEFECT, NEUTRAL, OMISSION, Verdict
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding

# How torch's own checks word a mismatch.
_WORDS = re.compile(
    r"same device|same GPU|different devices?|two devices|device type|expected device|[Ee]xpected .*to have device"
    r"|must be on (the )?(current )?device|should be on (the )?(GPU|device)|same dtype, memory and device"
    r"|Input type \((torch\.cuda\.\w+\) and \w+ type \(torch\.[A-Z]|torch\.[A-Z]\w+\) and \w+ type \(torch\.cuda)"
    r"|Input type \((CUDA\w+\) and \w+ type \((CPU|torch\.[A-Z])|CPU\w+\) and \w+ type \((CUDA|torch\.cuda))"
    r"|is on (CPU|cpu|cuda:\d+), but expected|too many CPU scalars|assigned grad .*(different|device)"
)
_MAX_CANDIDATES = 6  # for each device; the rest of a long list of operands is of the same origin
# Adjustments to a verdict's weight. The last three only break ties, so together they stay below one step of weight.
_AT_HOME_ON_CPU = -1.5  # when the model is on the CPU too, its own verdict must beat that of its inputs
_NOT_FLOATING = 0.4  # an index, a mask or a label should move to the data, and not the data to it
_NO_GRAPH = 0.2  # a constant should move to an activation, and not the other way
_EACH_LATER_GPU = -0.001  # in a pipeline, what is left behind is on the earlier GPU


class _Account(NamedTuple):
    """Why an operand is on `device` and not on `other`. `tensor` is None if the snapshot does not have it."""

    blame: float
    verdict: Verdict
    tensor: Value | None
    device: str
    other: str


def is_mismatch(failure: Failure) -> bool:
    in_torchs_words = _WORDS.search(failure.headline) and "generator" not in failure.headline
    return (failure.rule == "device" or bool(in_torchs_words)) and not failure.headline.startswith("Caught ")


def explain(failure: Failure) -> Finding | None:
    if not is_mismatch(failure):
        return None
    candidates = candidates_of(failure)
    devices = list(dict.fromkeys([*(tensor.device for tensor in candidates), *_named_devices(failure)]))
    accounts = [each for each in _accounts(failure, candidates, devices) if each.blame > 0]  # the rest are in place
    if any(each.verdict.deliberate and family.as_weight(failure, each.tensor) for each in accounts):
        # Weights that are kept on the CPU by design say nothing against a model on a GPU.
        accounts = [each for each in accounts if not (each.verdict.fixed_gpu and each.verdict.subject)]
    if not accounts and len(devices) < 2 and failure.rule != "device" and "same device" not in failure.headline:
        return None
    if not accounts:
        fix = "Move one operand with `.to(other.device)`."
        return failure.finding("device-mismatch", f"Tensors on different devices meet: {failure.headline}", None, fix)
    _, verdict, tensor, device, other = max(accounts, key=lambda each: each.blame)
    partner = max((each for each in candidates if each.device == other), key=lambda each: len(each.shape), default=None)
    is_in_place = verdict.weight <= (CHOICE if _has_weights(failure, device) else NEUTRAL)
    if is_in_place and tensor and partner and family.as_weight(failure, partner):
        verdict = _at_the_layer(failure, verdict, tensor, partner)
    alike = [each.verdict.cause for each in accounts if each.device == device and each.verdict.kind == verdict.kind]
    if verdict.kind == "factory-without-device":  # such as the two halves of an LSTM's state
        others = (place and dataclasses.replace(place, note="this needs the same change") for place in alike)
        verdict = dataclasses.replace(verdict, related=(*verdict.related, *others))
    if verdict.deliberate and tensor:
        verdict = _at_the_meeting(failure, verdict, tensor, partner, other)
    subject = verdict.subject or (misplaced.name_of(failure, tensor) if tensor else None)
    partner_name = partner and misplaced.name_of(failure, partner)
    met = f"`{partner_name}` on {other}" if partner_name else f"a tensor on {other}"
    return misplaced.finding(failure, verdict, f"{_quoted(subject)} is on {device} but meets {met}.")


def _accounts(failure: Failure, candidates: list[Value], devices: list[str]) -> Iterator[_Account]:
    home = _home(failure)
    for device in devices:
        if device == family.replica_device(failure) and len(devices) > 1:
            continue
        other = next((each for each in (home, *devices) if each in devices and each != device), "another device")
        here: list[Value | None] = [tensor for tensor in candidates if tensor.device == device]
        for tensor in here[:_MAX_CANDIDATES] or [None]:
            verdict = misplaced.explain(failure, tensor, other, device)
            if verdict and (verdict.cause or any(verdict.related)):
                yield _Account(_blame(failure, verdict, tensor, device, other, home), verdict, tensor, device, other)


def _quoted(subject: str | None) -> str:
    return "A tensor" if not subject else subject if subject.startswith("The ") else f"`{subject}`"


def _has_weights(failure: Failure, device: str) -> bool:
    """If a GPU has weights too, a tensor that was sent there may be meant for them."""
    return device != "cpu" and any(device in family.devices(failure.objects[each]) for each in failure.snapshot.modules)


def _at_the_layer(failure: Failure, verdict: Verdict, tensor: Value, weight: Value) -> Verdict:
    """An activation that enters a layer on the next GPU lacks a move at the call, wherever it was computed."""
    why = "The layers are on different GPUs, and this call does not move the layer's input."
    placed = misplaced.explain(failure, weight, tensor.device)
    move = placed.cause if placed else None
    moved = move and dataclasses.replace(move, note=f"the layer is put on {weight.device} here")
    related = (located(tensor.origin, "the input is made here"), moved, *(placed.related if placed else ()))
    return Verdict(
        verdict.kind, failure.crash, why, "Move the input to the layer's device in this call.", NEUTRAL, None, related
    )


def _at_the_meeting(failure: Failure, verdict: Verdict, kept: Value, partner: Value | None, gpu: str) -> Verdict:
    """What is kept on the CPU on purpose stays there. The line at which it meets a GPU tensor lacks a move."""
    flow = Flow(failure)
    nodes = syntax.header(flow.crash)
    mine, theirs = (next((node for node in nodes if each and flow.holds(node, each)), None) for each in (kept, partner))
    is_weight = any(family.as_weight(failure, each) for each in (kept, partner))
    is_written = isinstance(flow.crash, ast.AugAssign) or (
        mine and syntax.receiver(flow.crash or mine) is mine and syntax.called(flow.crash).endswith("_")
    )
    if theirs is not None and (is_written or (is_weight and mine is not None)):
        fix = advice.move(theirs, f"{ast.unparse(mine)}.device" if mine else '"cpu"')
    elif mine is not None and not is_weight:
        fix = advice.with_device(flow, advice.move(mine), mine, gpu)
    else:
        fix = "Bring the two to one device on this line, and leave the move to the CPU as it is."
    why = "It is kept on the CPU on purpose, and this line does not bring the two together."
    related = (verdict.cause and dataclasses.replace(verdict.cause, note="it is moved to the CPU here"),)
    return Verdict("device-mismatch", failure.crash, why, fix, verdict.weight, verdict.subject, related)


def candidates_of(failure: Failure) -> list[Value]:
    """The operands of the failed call: the kernel's own, or else those of the innermost frame that has a mix."""
    flow = Flow(failure)
    shown = [value for node in flow.crash_operands for value in _values(flow, node)]
    groups = [failure.operands]
    for frame in failure.library_frames:
        groups.append(
            frame.tensors() + (frame.module.weights() if frame.module and frame.function == "forward" else [])
        )
    if failure.library_frame("_dynamo/convert_frame.py"):
        groups = []  # the compiler's stand-ins for the tensors
    for group in (*groups, shown):
        unexcused = [tensor for tensor in group if tensor.shape or tensor.on_gpu]
        for tensors in (unexcused, group):
            if len({tensor.device for tensor in tensors}) > 1:
                return list(dict.fromkeys(tensors))
    return [tensor for tensor in shown if tensor.shape or tensor.on_gpu]


def _values(flow: Flow, node: ast.AST) -> list[Value]:
    if value := flow.value(node):
        return list(value.tensors()) if value.sort != "object" else []
    parts = node.elts if isinstance(node, ast.List | ast.Tuple) else []
    return [tensor for part in parts for tensor in _values(flow, part)]


def _named_devices(failure: Failure) -> list[str]:
    found = re.findall(r"\bcuda:\d+|\bcpu\b", failure.headline.replace("either on cpu", ""))
    return [*found, "cpu"] if re.search(r"\(torch\.[A-Z]|CPU", failure.headline) else found


def _home(failure: Failure) -> str | None:
    """The device that the program means to compute on, if there is just one."""
    if replica := family.replica_device(failure):
        return replica
    if failure.snapshot.device:
        return f"cuda:{failure.snapshot.device}"
    models = [failure.running_model] if failure.running_model else []
    if not any(tensor.on_gpu for model in models for tensor in model.weights()):
        models += [failure.objects[each] for each in failure.snapshot.modules]
    used = {tensor.device for model in models for tensor in model.weights()}
    gpus = [device for device in used if device.startswith("cuda")]
    return gpus[0] if len(gpus) == 1 else "cpu" if used and not gpus else None


def _blame(
    failure: Failure, verdict: Verdict, tensor: Value | None, device: str, other: str, home: str | None
) -> float:
    score = verdict.weight
    if device != "cpu" and other == "cpu":
        # A GPU is where things belong, unless the model is on the CPU and one line insists on a GPU.
        loaded = home == "cpu" and verdict.kind == "checkpoint-device"
        insists = loaded or (verdict.fixed_gpu and score > OMISSION and (home == "cpu" or _chose_the_cpu(failure)))
        score = score if insists else score - DEFECT
    elif device == home and device != "cpu" and not _misplaces_the_home(failure, verdict, device):
        score -= OMISSION
    elif device == "cpu" == home and verdict.kind in ("factory-without-device", "input-not-moved"):
        score += _AT_HOME_ON_CPU
    if tensor and not tensor.dtype.startswith(("float", "bfloat")):
        score += _NOT_FLOATING
    if tensor and not tensor.grad_fn:
        score += _NO_GRAPH
    return score + _EACH_LATER_GPU * int(device.partition(":")[2] or 0)


def _chose_the_cpu(failure: Failure) -> bool:
    """Whether every `module.to(device)` of the program was given the CPU."""
    moves = [move for value in failure.objects for move in value.history.moves]
    return {move.device for move in moves if move.verb == "to" and move.device} == {"cpu"}


def _misplaces_the_home(failure: Failure, verdict: Verdict, device: str) -> bool:
    """Whether the model itself may be on this GPU by accident: by a bare `.cuda()`, or by a checkpoint."""
    is_model = verdict.subject is not None
    by_default = verdict.fixed_gpu and device == "cuda:0" and bool(is_model or failure.rank)
    return by_default or (is_model and verdict.kind == "checkpoint-device")
