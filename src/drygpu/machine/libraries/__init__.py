"""What other packages need beyond devices and operators. Each is patched only when it is imported.

Importing this package does not import torch, because `before_torch` and `nvidia_smi` work without it.
"""

from __future__ import annotations

import importlib

_PARTS = "binaries bitsandbytes deepspeed hub inductor lightning nvml stand_ins transformers triton".split()


def install() -> None:
    for name in _PARTS:
        importlib.import_module(f"{__name__}.{name}").install()
