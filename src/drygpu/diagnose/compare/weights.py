"""Differences in the weights and buffers that the gradients and the settings do not account for."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.compare import numbers
from drygpu.diagnose.compare.pairs import Pair
from drygpu.diagnose.compare.verdict import Cause, differs
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import between
from drygpu.diagnose.source.flow import Flow, overwritten
from drygpu.findings import Finding
from drygpu.protocol.site import CallStack

_ONE_START = "Seed every rank alike before the model is built, or broadcast these tensors from one rank."


def at_start(pair: Pair, names: list[str], flow: Flow, *, is_split: bool) -> Finding:
    entries = [entry for name in names for entry in pair.pairing.described.get(name, ())]
    subject = f"Training begins with other values of {numbers.listed(names)}"
    loads = [each.loaded for each in entries if each.loaded]
    if is_split:
        how = f"{subject} on one rank than on another {pair.ours.where}."
        if loads:
            found = Cause.among(loads, "Not every rank loads the same.", "Load on every rank, or broadcast afterwards.")
        else:
            found = Cause.among([each.made for each in entries][:1], "Each rank initialises its own copy.", _ONE_START)
        return differs(how, found or Cause("", None, _ONE_START))
    how = f"{subject} {pair.ours.where} than {pair.theirs.where}, and chance does not explain them."
    loads += [each.loaded for name in names for each in pair.pairing.theirs.described().get(name, ()) if each.loaded]
    fix = "Load or initialise every tensor in full, also the buffers that no checkpoint holds."
    candidates = loads or flow.sources.calls("to_empty") or [each.made for each in entries][:1]
    return differs(how, Cause.at(candidates, "", fix))


def edited(pair: Pair, names: list[str], flow: Flow, earlier: CallStack) -> Finding:
    how = (
        f"Before step {pair.number} something other than the optimizer changes {numbers.listed(names)}, "
        f"and differently {pair.ours.where} than {pair.theirs.where}."
    )
    loads = [clue.line for clue in pair.loads("module")]
    fix = "Load on every rank the weights of the step at which training goes on."
    found = Cause.among(loads, "", fix)
    reached = between(flow, earlier, pair.ours.moment.step.site)
    edits = [each for each in reached if re.search(r"\.(data|weight|bias)\b|^(p|param\w*)$", _target(each))]
    fix = "Change the weights in the same way on every rank, from values of the whole batch and the whole tensor."
    return differs(how, found or Cause.at(edits, "", fix))


def updated(pair: Pair, names: list[str], size: float) -> Finding:
    how = (
        f"At step {pair.number} the optimizer's update of {numbers.listed(names)} {pair.ours.where} differs from that "
        f"{pair.theirs.where} by {size:.2g} of its size, although the gradients and the settings agree."
    )
    if loads := pair.loads("optimizer") or pair.loads():
        lines = [clue.line for clue in loads]
        why = "The optimizer's state is not what it was before the checkpoint."
        fix = "Save the state of every rank's shard of the optimizer, and load it on every rank."
    else:
        lines = []
        is_sharded = any(whole.is_sharded for whole in pair.ours.wholes("after").values())
        why = "The optimizer sees only each rank's shard of a parameter." if is_sharded else ""
        fix = "Give both runs the same optimizer, and keep its state."
        if is_sharded:
            fix = "Use an optimizer that works element by element, or give it whole tensors."
    return differs(how, Cause.at(lines or [pair.ours.moment.step.built], why, fix))


def of_state(pair: Pair, names: list[str], flow: Flow) -> Finding:
    how = (
        f"By step {pair.number}, {numbers.listed(names)} {'has' if len(names) == 1 else 'have'} changed differently "
        f"{pair.ours.where} than {pair.theirs.where}. No optimizer trains {'it' if len(names) == 1 else 'them'}."
    )
    entries = [entry for name in names for entry in pair.pairing.described.get(name, ())]
    attributes = "|".join(
        re.escape(each.name.split()[0].rpartition(".")[2]) for each in entries if each.role != "other"
    )
    pattern = rf"\.({attributes})\b" if attributes else r"ema|teacher|target|shadow|average"
    writes = [each for each in flow.sources.nodes() if re.search(pattern, _target(each), re.I)]
    writes = [each for each in writes if syntax.function_name(each) != "__init__"]
    if found := Cause.among(
        (clue.line for clue in pair.loads("module")), "", "Save and load this state with the rest."
    ):
        return differs(how, found)
    fix = "Update it once in each step, from sums that are all-reduced over the ranks."
    is_one_update = len({syntax.scope_of(each) for each in writes}) == 1
    return differs(how, Cause.at(sorted(writes, key=syntax.start)[:1] if is_one_update else writes, "", fix))


def _target(node: ast.AST) -> str:
    target = overwritten(node)
    return syntax.text(target, 200) if target else ""
