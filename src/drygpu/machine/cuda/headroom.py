"""Libraries size themselves by a GPU's free memory, and that memory is really the host's.

So unless `--memory` says otherwise, a GPU looks as if another tenant held the part that the host could not supply.
"""

from __future__ import annotations

import os

import torch

from drygpu.gpu_models import GIB
from drygpu.machine.cuda.bindings import bind
from drygpu.protocol import records
from drygpu.settings import Settings


def install(settings: Settings) -> None:
    offered = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    if settings.memory or offered >= settings.model.memory:
        return
    measure = torch._C._accelerator_getMemoryInfo

    def memory_info(index: int) -> tuple[int, int]:
        records.write_note(
            f"mem_get_info offered at most {offered / GIB:.1f} GiB of each GPU, "
            "a quarter of this machine's memory. With --memory it offers all."
        )
        free, total = measure(index)
        return max(free - (total - offered), 0), total

    bind(_accelerator_getMemoryInfo=memory_info)
