"""Note which line took a state dict through a wrapper, and notice a lenient load that matched nothing."""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import nn

from drygpu.machine import patch
from drygpu.machine.observe import history, sources
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.usercode import is_user_file

_INNER_NAMES = ("module", "_orig_mod")


def install() -> None:
    patch.observe(nn.Module, "state_dict", after=_saved)
    patch.observe(nn.Module, "load_state_dict", after=_loaded)


def _saved(caller: FrameType, state: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
    if len(module._modules) != 1 or (inner := next(iter(module._modules))) not in _INNER_NAMES:
        return
    site, prefix = history.user_site(caller), f"{keywords.get('prefix', '')}{inner}."
    if site and records.is_new("wrapped-state", site, prefix):
        key = next((key for key in state if key.startswith(prefix)), None)
        records.write(seen.WrappedState(site, key, type(module).__name__))


def _loaded(caller: FrameType, result: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
    missing, unexpected = result
    if not (missing and unexpected and is_user_file(caller.f_code.co_filename)):
        return
    site = history.user_site(caller)
    if records.is_new("lenient-load", site):
        texts = sources.texts([caller.f_code.co_filename])
        records.write(seen.LenientLoad(site, type(module).__name__, missing[:200], unexpected[:200], texts))
