"""Each suite has `record(is_wanted)`, which gives its verdicts by name, and `scores(name, expected, got)`."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import NamedTuple

from drygpu.gpu_models import GPU_MODELS


class Part(NamedTuple):
    """A suite on one model of GPU. Without a truth recorded on the oracle, every verdict must be "ok"."""

    name: str
    suite: str
    has_truth: bool
    model: str = "A100"

    @property
    def capability(self) -> str:
        return "{}{}".format(*GPU_MODELS[self.model].capability)


# One model for each compute capability that CUDA 13 serves and that chooses its attention kernel differently.
_ATTENTION_MODELS = ("T4", "A100", "L4", "H100", "B200")

PARTS = [
    Part("probes", "probes", has_truth=False),
    Part("cases", "cases", has_truth=False),
    Part("operators", "operators", has_truth=True),
    Part("values", "values", has_truth=False),
    Part("collectives", "collectives", has_truth=True),
    Part("distributed", "distributed", has_truth=False),
    Part("limits", "limits", has_truth=True),
    *(Part(f"attention-{model}", "attention", has_truth=True, model=model) for model in _ATTENTION_MODELS),
]
SUITES = list(dict.fromkeys(part.suite for part in PARTS))


def module_of(suite: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{suite}")
