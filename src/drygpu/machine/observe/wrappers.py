"""An attribute set on DataParallel or DDP never reaches the model inside."""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import nn

from drygpu.machine.observe import history, sources
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.usercode import is_user_file

PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_ABSENT = object()


def assigning(caller: FrameType, wrapper: nn.Module, name: str, value: Any) -> None:
    inner = wrapper.__dict__.get("_modules", {}).get("module")
    if inner is None or not is_user_file(caller.f_code.co_filename) or hasattr(type(wrapper), name):
        return
    if caller.f_code.co_name in ("__init__", "__setattr__"):
        return  # a subclass of the wrapper, minding its own attributes
    held = _held(inner, name)
    if held is _ABSENT or held is value or name == "module" or name.startswith("_"):
        return
    if isinstance(held, int | float | str) and type(held) is type(value) and held == value:
        return
    site = history.user_site(caller)
    if records.is_new("wrapper-write", site):
        texts = sources.texts([caller.f_code.co_filename])
        records.write(seen.WrapperWrite(site, type(wrapper).__name__, type(inner).__name__, name, texts))


def _held(module: nn.Module, name: str) -> Any:
    own = module.__dict__
    return next(
        (table[name] for table in (own, own["_modules"], own["_parameters"], own["_buffers"]) if name in table), _ABSENT
    )
