"""The moment before a model first trains. The first run saves its weights there, and the baseline takes them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import weakref
import zlib
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import patch
from drygpu.machine.compare import matching, noise, sketches, tensors, trace
from drygpu.machine.compare.tensors import Shard, Tracked
from drygpu.machine.observe import history, sources
from drygpu.protocol import training
from drygpu.protocol.site import Site
from drygpu.protocol.training import Changed, Entry, Links, Region, Start, Texts
from drygpu.usercode import user_stack

_LIKELY = 6.0  # standard deviations by which two random draws of a tensor may differ in size

tracked: weakref.WeakKeyDictionary[Any, list[Tracked]] = weakref.WeakKeyDictionary()  # for each optimizer
waiting: list[weakref.ref[Any]] = []  # the optimizers that have been given parameters since the last start
_loaded: dict[tuple[int, str], Site | None] = {}
_has_read_checkpoint = False


def install() -> None:
    patch.observe(torch.optim.Optimizer, "add_param_group", after=_given_parameters)
    patch.observe(nn.Module, "__setstate__", after=tensors.note_maker)
    patch.observe(nn.Module, "_load_from_state_dict", before=_loading)
    patch.observe(torch, "load", before=_reading)
    for module, name in (("safetensors.torch", "load_file"), ("torch.distributed.checkpoint", "load")):
        patch.when_imported(module, functools.partial(patch.observe, name=name, before=_reading))


def _given_parameters(caller: FrameType, result: None, optimizer: Any, *arguments: Any, **named: Any) -> None:
    if not any(each() is optimizer for each in waiting):
        waiting.append(weakref.ref(optimizer))


def _reading(caller: FrameType, *arguments: Any, **named: Any) -> None:
    global _has_read_checkpoint
    _has_read_checkpoint = True


def _loading(caller: FrameType, module: nn.Module, state: Any, prefix: str, *rest: Any, **named: Any) -> None:
    if not prefix:
        trace.add_clue("loaded", history.user_site(caller), "module")
    for name in (*module._parameters, *module._buffers) if _has_read_checkpoint else ():
        if prefix + name in state:
            _loaded[id(module), name] = history.user_site(caller)


def begin(*, may_change: bool = True) -> None:
    """Without `may_change`, the gradients exist already, so other weights would come too late."""
    optimizers = [each for reference in waiting if (each := reference()) is not None]
    waiting.clear()
    if not optimizers:
        return
    trace.is_training = True
    number = next(n for n in itertools.count() if not os.path.exists(_path(trace.folder, n)))
    with tensors.reading():
        found = tensors.inventory(optimizers)
        start = Start([_entry(each) for each in found], noise.is_seeded())
        training.append(_path(trace.folder, number), start)
        trace.write(start)
        if trace.plan.follows:
            found = _follow(trace.plan.follows, number, found, start.entries, may_change)
    tracked.update(dict.fromkeys(optimizers, found))


@functools.cache
def save_texts() -> None:
    running = [place.file for place in user_stack()]
    training.append(training.path_of(trace.folder, "remarks", trace.rank()), Texts(sources.texts(running)))


def _path(folder: str, number: int) -> str:
    return training.path_of(folder, f"start-{number}", trace.rank())


def _entry(each: Tracked) -> Entry:
    loaded = _loaded.get(each.owner) if each.owner else None
    if (shard := each.shard()) is None or not shard.values.numel():
        return Entry(each.name, each.shape, each.role, loaded, each.made, "", Region((), ()), (), "")
    sketch, dtype = sketches.of(shard.values, shard.region, each.shape), str(shard.values.dtype).removeprefix("torch.")
    entry = Entry(each.name, each.shape, each.role, loaded, each.made, dtype, shard.region, sketch, "")
    return entry if trace.plan.follows else entry._replace(file=_save(entry, shard.values))


def _save(entry: Entry, values: torch.Tensor) -> str:
    """Ranks that hold the same values choose the same name, and only the first writes."""
    name = hashlib.sha256(repr((entry.name, entry.region, entry.dtype, entry.sketch)).encode()).hexdigest()
    path, values = training.path_of(trace.folder, name), values.contiguous()
    with contextlib.suppress(FileExistsError), open(path, "xb") as file:
        file.write(tensors.memory_of(values))
    return path


def _follow(folder: str, number: int, mine: list[Tracked], described: list[Entry], may_change: bool) -> list[Tracked]:
    """Returns what to record from now on: these tensors, and the pieces into which the first run has cut them."""
    paths = next(filter(None, (training.paths_of(folder, f"start-{n}") for n in range(number, -1, -1))), {})
    theirs = {rank: next(training.events(path)).entries for rank, path in paths.items()}
    may_change = may_change and bool(training.paths_of(folder, f"start-{number}"))
    known = {each: entry.sketch for each, entry in zip(mine, described, strict=True)}

    def is_equal(entry: Entry, own: Tracked) -> bool:
        if own not in known:
            known[own] = part.sketch if (part := own.part()) else ()
        return bool(entry.sketch) and entry.sketch == known[own]

    pairs = matching.match(theirs, mine, is_equal)
    paired = set(pairs.values())
    links = Links({}, [each.name for each in mine if each.role == "trained" and each not in paired], [], set())
    shards: dict[Tracked, dict[Region, Entry]] = {}
    # Where the ranks hold different tensors under one name, this rank's counterpart has the one that is meant.
    for place, rank in sorted(enumerate(theirs), key=lambda pair: pair[1] != trace.rank()):
        for entry in theirs[rank]:
            if (own := pairs.get((rank, entry.name))) is None:
                continue
            if (axis := matching.split_axis(entry, own)) is not None:
                pieces = _pieces(own, entry.shape, axis)
                pieces.insert(0, pieces.pop(place % len(pieces)))
                own = next((each for each in pieces if is_equal(entry, each)), pieces[0])
                links.guessed.extend([] if is_equal(entry, own) else [entry.name])
            links.names[rank, entry.name] = own.name
            shards.setdefault(own, {}).setdefault(entry.region, entry)
    for own, entries in shards.items() if may_change else ():
        if not all(is_equal(entry, own) for entry in entries.values()) and _take(own, list(entries.values())):
            links.taken.add(own.name)
    for own in mine if trace.plan.nudge and may_change else ():
        _nudge(own)
    trace.write(links)
    return mine + [each for each in shards if each.piece]


def _pieces(own: Tracked, shape: tuple[int, ...], axis: int) -> list[Tracked]:
    pieces = []
    for start in range(0, own.shape[axis], shape[axis]):
        region = Region(tuple(start if each == axis else 0 for each in range(len(shape))), shape)
        name = f"{own.name}[{':, ' * axis}{start}:{start + shape[axis]}]"
        pieces.append(dataclasses.replace(own, name=name, shape=shape, piece=region))
    return pieces


def _take(own: Tracked, entries: list[Entry]) -> bool:
    """Only what chance may have set is replaced, so a wrong checkpoint or a forgotten initialisation still shows."""
    entries = [each for each in entries if each.file]
    if own.owner in _loaded or any(each.loaded for each in entries) or (shard := own.shard()) is None:
        return False
    size = math.prod(own.shape)
    if sum(math.prod(each.region.size) for each in entries) != size or (own.role == "buffer" and size == 1):
        return False
    whole = shard.values.new_empty(own.shape)
    for each in entries:
        count, dtype = math.prod(each.region.size), getattr(torch, each.dtype)
        saved = torch.from_file(each.file, size=count, dtype=dtype, device="cpu")
        sketches.cut(whole, each.region).copy_(saved.view(each.region.size))
    if not torch.equal(wanted := _mine(whole, shard), shard.values):
        if not _may_be_redrawn(wanted, shard.values):
            return False
        shard.values.copy_(wanted)
        trace.remark(Changed("weights"))
    return True


def _may_be_redrawn(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.numel() == 1:
        return True
    if any(bool((each == each.reshape(-1)[0]).all()) for each in (one, other)):
        return False
    sizes = [float(each.abs().sum(dtype=torch.float64)) for each in (one, other)]
    return abs(math.log(sizes[0]) - math.log(sizes[1])) < 0.1 + _LIKELY / math.sqrt(one.numel())


def _nudge(own: Tracked) -> None:
    if own.role == "trained" and (shard := own.shard()) is not None:
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(own.name.encode()))
        draws = torch.empty(own.shape, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)
        step = torch.finfo(shard.values.dtype).eps
        if step > abs(nudge := trace.plan.nudge):  # too small to store, so a share of the weights moves further
            draws, nudge = draws.sign() * (draws.abs() < abs(nudge) / step), math.copysign(step, nudge)
        shard.values.copy_(shard.values * (1 + nudge * _mine(draws, shard)))


def _mine(whole: torch.Tensor, shard: Shard) -> torch.Tensor:
    return sketches.cut(whole, shard.region).view_as(shard.values)
