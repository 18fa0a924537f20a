"""The places where the host gets a made-up value. They are recorded, for the report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from drygpu import usercode
from drygpu.machine import core, patch, values
from drygpu.protocol import records
from drygpu.protocol.shapes import MadeUpRead, Values
from drygpu.protocol.site import Site, site_at


def install() -> None:
    for name in ("numpy", "tolist"):  # they read a tensor's memory without an operator
        patch.wrap(torch.Tensor, name, _with_stand_ins)
    patch.when_imported("torch.distributions.distribution", _skip_validation_of_distributions)


def _skip_validation_of_distributions(module: Any) -> None:
    """A distribution checks its parameters, and made-up probabilities do not add up to 1."""

    def trusting(initialize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialize)
        def __init__(self: Any, *arguments: Any, **named: Any) -> None:
            if values.of(*(each for each in vars(self).values() if isinstance(each, torch.Tensor))):
                arguments, named = arguments[:2], named | {"validate_args": False}
            initialize(self, *arguments, **named)

        return __init__

    patch.wrap(module.Distribution, "__init__", trusting)


@core.answers("made_up_read")
def _read_by_operator(address: int, as_condition: bool) -> None:
    site = site_at(address)
    _record(MadeUpRead(site and site.whole_line, as_condition))


def _record(read: MadeUpRead) -> None:
    if records.is_new(read):
        records.write(read)


def _with_stand_ins(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def reading(tensor: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return read(tensor, *arguments, **named)
        if tensor.is_cuda and type(tensor) is torch.Tensor and read.__name__ == "tolist":
            tensor = tensor.detach().cpu()  # this waits for a pending collective, whose result may be made up
        if held := values.of(tensor):
            line = usercode.user_line()
            _record(MadeUpRead(Site(line.file, line.line) if line else None, False))
        if held == Values.HOLLOW:
            core.native.write_stand_ins(tensor._cdata)
        try:
            return read(tensor, *arguments, **named)
        except BaseException as error:
            patch.hide_own_frames(error)
            raise

    return reading
