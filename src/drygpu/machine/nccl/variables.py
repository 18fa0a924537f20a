"""The environment variables that ProcessGroupNCCL reads. A value that it cannot parse is an error."""

from __future__ import annotations

import os
import re

from drygpu.machine.nccl import refusals

_TRUE, _FALSE = ("y", "yes", "1", "t", "true"), ("n", "no", "0", "f", "false")
_FLAGS = """BLOCKING_WAIT NAN_CHECK DESYNC_DEBUG ENABLE_TIMING HIGH_PRIORITY DUMP_ON_TIMEOUT ENABLE_MONITORING
    AVOID_RECORD_STREAMS""".split()
_NUMBERS = ("ASYNC_ERROR_HANDLING",)
_ALSO_WITHOUT_PREFIX = ("BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_TIMING", "ASYNC_ERROR_HANDLING")


def _given(setting: str) -> dict[str, str]:
    """The spellings that are set, and their values. The first takes precedence."""
    names = [f"TORCH_NCCL_{setting}", *([f"NCCL_{setting}"] if setting in _ALSO_WITHOUT_PREFIX else [])]
    return {name: os.environ[name].lower() for name in names if name in os.environ}


def is_on(setting: str) -> bool:
    return next(iter(_given(setting).values()), "") in _TRUE


def check() -> None:
    for setting in (*_FLAGS, *_NUMBERS):
        for name, value in _given(setting).items():
            if not (re.match(r"\s*[-+]?\d", value) if setting in _NUMBERS else value in _TRUE + _FALSE):
                refusals.refuse(RuntimeError(f"Invalid value for environment variable: {name}"), "variable", name)
