"""Note the line behind each attribute and each move of a module, and behind each loader."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import patch
from drygpu.machine.observe import data_parallel, endings, history, lost_parameters, peaks, switches, wrappers
from drygpu.protocol.snapshot import Move
from drygpu.usercode import variables_of

_PLAIN = (int, float, bool, str, type(None))
_REPLICATING = {id(nn.Module._replicate_for_data_parallel.__code__), id(nn.parallel.replicate.__code__)}
_MOVES_KEPT = 6  # from different lines; only the latest move and the latest cast decide anything
_VERBS = {
    "cpu": ("cpu", None),
    "cuda": ("cuda", None),
    "half": (None, "float16"),
    "bfloat16": (None, "bfloat16"),
    "float": (None, "float32"),
    "double": (None, "float64"),
}


def install() -> None:
    patch.observe(nn.Module, "__setattr__", before=_assigning)
    patch.observe(nn.Module, "_apply", before=endings.moving, after=_moved)
    patch.observe(torch.utils.data.DataLoader, "__setattr__", before=_loader_built)
    for kind in ("forward_hook", "forward_pre_hook"):
        patch.observe(nn.Module, f"register_{kind}", before=functools.partial(_hooking, f"_{kind}s"))
    nn.modules.module.register_module_module_registration_hook(patch.hook(_registering))
    nn.modules.module.register_module_buffer_registration_hook(patch.hook(_registering))
    lost_parameters.install()


def _assigning(caller: FrameType, module: nn.Module, name: str, value: Any) -> None:
    if id(caller.f_code) in _REPLICATING:  # DataParallel, at every step
        return
    if name == "training":  # every module gets this at each train() and eval(), and only RNNs are hurt by it
        if isinstance(module, nn.RNNBase) and module.__dict__.get("training") != value:
            history.of(module, caller).mode = history.user_site(caller)
            if value is False:
                switches.note("rnn eval", caller)
        return
    if "_is_replica" in module.__dict__:
        data_parallel.assigning(caller, module, name, value)
        return
    known = history.of(module, caller)
    if type(value) not in _PLAIN:
        known.assigned[name] = history.now(caller)
        if type(value) in lost_parameters.CONTAINERS or (type(value) is torch.Tensor and value.requires_grad):
            lost_parameters.assigning(caller, module, name, value)
    if isinstance(module, wrappers.PARALLEL):
        wrappers.assigning(caller, module, name, value)


def _registering(caller: FrameType, module: nn.Module, name: str, value: Any) -> None:
    """`add_module` and `register_buffer` do not go through `__setattr__`."""
    if caller.f_code.co_name != "__setattr__" and "_is_replica" not in module.__dict__:
        history.of(module, caller).assigned[name] = history.now(caller)


def _hooking(table: str, caller: FrameType, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
    history.of(module, caller).assigned[table] = history.now(caller)


def _moved(caller: FrameType, result: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
    peaks.see_weights(module)
    verb = caller.f_code.co_name
    if verb == "_apply":  # a child, or a subclass passing the call on
        outer = caller
        while outer.f_back is not None and outer.f_code.co_name in ("_apply", "observed"):
            if outer.f_code.co_name == "observed":
                return
            outer = outer.f_back
        caller, verb = outer, outer.f_code.co_name
    device, dtype = _VERBS.get(verb, (None, None))
    if verb in ("to", "to_empty"):
        given = variables_of(caller)
        device = None if given.get("device") is None else str(given["device"])
        dtype = str(given["dtype"]).removeprefix("torch.") if given.get("dtype") else None
    elif verb not in _VERBS:
        return
    known = history.of(module, caller)
    move = Move(*history.now(caller), verb, device, dtype)
    others = [earlier for earlier in known.moves if earlier.site != move.site]
    known.moves = [*others[-_MOVES_KEPT:], move]


def _loader_built(caller: FrameType, loader: object, name: str, value: Any) -> None:
    history.of(loader, caller)
