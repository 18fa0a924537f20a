"""Code went past the virtual devices to the real driver, which is not there. That is never the program's bug."""

from __future__ import annotations

import dataclasses
import re

from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding

_WORDS = re.compile(
    r"CUDA driver version is insufficient|no CUDA-capable device|DispatchStub: missing kernel|Found no NVIDIA driver"
)


def explain(failure: Failure) -> Finding | None:
    if not failure.snapshot.gpus or not _WORDS.search(failure.headline):
        return None
    message = f"drygpu cannot emulate this call, which needs a real CUDA driver: {failure.headline}"
    fix = "Switch the feature off for this run, or check that part on a real GPU."
    return dataclasses.replace(failure.finding("unsupported", message, None, fix), severity="unsupported")
