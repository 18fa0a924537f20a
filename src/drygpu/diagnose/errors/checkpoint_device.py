"""A checkpoint names a GPU that this machine does not have."""

from __future__ import annotations

import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.source import syntax
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    if not failure.headline.startswith("Attempting to deserialize object on"):
        return None
    index = re.search(r"device (\d+)", failure.headline)
    gpu, count = f"cuda:{index[1]}" if index else "a GPU", failure.snapshot.gpus
    call = failure.sources.at(failure.crash_site)
    sees = f"this process sees {count or 'no'} GPU{'' if count == 1 else 's'}"
    if call is not None and syntax.keyword(call, "map_location"):
        message, fix = f"`map_location` sends the checkpoint to {gpu}, and {sees}.", "Map it to a device that exists."
    else:
        message = f"The checkpoint was saved from {gpu} and is loaded back there, but {sees}."
        fix = 'Pass `map_location="cpu"` to `torch.load`, and move the model afterwards.'
    return failure.finding("checkpoint-device", message, failure.crash, fix)
