"""Switches off dropout, noise and batch statistics in both runs, since they differ even in a correct program."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils._device
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from drygpu.machine import patch
from drygpu.machine.compare import scripting, tensors, trace
from drygpu.machine.nccl import announcements
from drygpu.protocol.training import Changed
from drygpu.usercode import frames_from

_SEED = 1_000_003  # any number that programs do not pick themselves
_LOSS_SCALE = 1024.0  # keeps small gradients, and leaves room for a rank's own being larger than the average
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split()
# What a draw inside a model gives instead. A half is a valid result of each, and zero would hide what it multiplies.
_DRAWS = ((torch, "rand rand_like randn randn_like", 0.5), (torch, "bernoulli", 1), (torch.Tensor, "bernoulli_", 1))

_seeded_rank = 0


def install() -> None:
    global _seeded_rank
    _seeded_rank = 0 if trace.plan.one_seed else trace.rank()
    _seed(_SEED + _seeded_rank)
    torch.cuda.manual_seed_all(_SEED + _seeded_rank)
    patch.when_imported("numpy.random", lambda module: module.seed(_SEED + _seeded_rank))
    announcements.joined.listeners.append(_seed_late_rank)
    for name in _DROPOUTS:
        patch.wrap(functional, name, functools.partial(_without_dropout, 1, "p", 0.5))
        scripting.keep(functional, name, scripting.no_dropout)
    patch.wrap(functional, "scaled_dot_product_attention", functools.partial(_without_dropout, 4, "dropout_p", 0))
    scripting.keep(functional, "scaled_dot_product_attention")
    patch.observe(nn.RNNBase, "__init__", after=_rnn_built)
    torch.utils._device._device_constructors()  # it remembers the factories, and must know the real ones
    for owner, names, value in _DRAWS:
        for name in names.split():
            patch.wrap(owner, name, functools.partial(_constant_in_models, value))
            scripting.keep(owner, name)
    patch.wrap(functional, "batch_norm", _by_sample)
    scripting.keep(functional, "batch_norm", scripting.norm_by_sample)
    patch.wrap(nn.SyncBatchNorm, "forward", _unsynchronized)
    patch.observe(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", before=_scaling)


def _seed(number: int) -> None:
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)


def _seed_late_rank() -> None:
    """A spawned process learns its rank only now. Unless the program has seeded it, it must not draw as rank 0 does."""
    if not trace.plan.one_seed and trace.rank() != _seeded_rank and torch.initial_seed() == _SEED + _seeded_rank:
        _seed(_SEED + trace.rank())
        torch.cuda.manual_seed_all(_SEED + trace.rank())


def is_seeded() -> bool:
    """Whether the program has seeded torch itself."""
    return bool(torch.initial_seed() not in (_SEED, _SEED + trace.rank()))


@contextlib.contextmanager
def seeds_kept() -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the host's generators, and puts their states back afterwards."""
    numpy = sys.modules.get("numpy.random")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()
    try:
        yield _seed
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.set_state(states[2])


def random_state() -> object:
    """It changes with every draw, except those of `_DRAWS` inside a model."""
    offsets = [generator.get_offset() for generator in torch.cuda.default_generators]
    return offsets, tensors.checksum(torch.get_rng_state()), hash(random.getstate())


def _without_dropout(position: int, name: str, default: float, plain: Callable[..., Any]) -> Callable[..., Any]:
    def without_dropout(*arguments: Any, **named: Any) -> Any:
        if len(arguments) > position:
            rate, arguments = arguments[position], (*arguments[:position], 0.0, *arguments[position + 1 :])
        else:
            rate, named = named.get(name, default), {**named, name: 0.0}
        if not is_dynamo_compiling() and rate:
            trace.remark(Changed("dropout"))
        return plain(*arguments, **named)

    return functools.wraps(plain)(without_dropout)


def _rnn_built(caller: FrameType, result: None, rnn: nn.RNNBase, *arguments: Any, **named: Any) -> None:
    if rnn.dropout:
        rnn.dropout = 0.0
        trace.remark(Changed("dropout"))


def _constant_in_models(value: float, plain: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*arguments: Any, **named: Any) -> Any:
        if is_dynamo_compiling() or not (trace.is_training and _is_in_model(sys._getframe(1))):
            return plain(*arguments, **named)
        trace.remark(Changed("noise"))
        generators = (torch.default_generator, *torch.cuda.default_generators)
        states = [each.get_state() for each in generators]
        result = plain(*arguments, **named)
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
        result.detach().fill_(value)
        return result

    return functools.wraps(plain)(draw)


def _is_in_model(caller: FrameType) -> bool:
    """Only `forward` counts: on several GPUs, Lightning calls the whole training step through a module."""
    names = [frame.f_code.co_name for frame in frames_from(caller)]
    return "_call_impl" in names and "training_step" not in names[: names.index("_call_impl")]


def _by_sample(plain: Callable[..., Any]) -> Callable[..., Any]:
    def batch_norm(*arguments: Any, **named: Any) -> torch.Tensor:
        if not (arguments[5] if len(arguments) > 5 else named.get("training")):
            return plain(*arguments, **named)
        if not is_dynamo_compiling():
            trace.remark(Changed("batch norm"))
        return scripting.norm_by_sample(*arguments, **named)

    return functools.wraps(plain)(batch_norm)


def _unsynchronized(plain: Callable[..., Any]) -> Callable[..., Any]:
    """The baseline may have a plain BatchNorm in its place."""

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return plain(self, input)
        if not is_dynamo_compiling():
            trace.remark(Changed("synchronized batch norm"))
        return scripting.norm_by_sample(input, None, None, self.weight, self.bias, True, eps=self.eps)

    return functools.wraps(plain)(forward)


def _scaling(caller: FrameType, scaler: Any, device: Any) -> None:
    """From torch's default, the scaler skips steps until the gradients fit, and how many depends on the split."""
    if scaler._init_scale > _LOSS_SCALE:
        scaler._init_scale = _LOSS_SCALE
        trace.remark(Changed("scaler", (int(_LOSS_SCALE),)))
