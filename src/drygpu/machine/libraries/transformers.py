"""A model that is told to use `flash_attention_2` asks for flash_attn on the user's behalf."""

from __future__ import annotations

import sys
from typing import Any

from drygpu.machine import patch
from drygpu.machine.libraries import stand_ins

_CHOOSER = "_check_and_adjust_attn_implementation"


def _clear_cached_probes() -> None:
    probes = sys.modules["transformers.utils.import_utils"]
    for name, probe in vars(probes).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(probe, "cache_clear"):
            probe.cache_clear()
    getattr(probes, "PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault("flash_attn", ["flash_attn"])


def _ask_for_flash_attn(caller: object, model: Any, attn_implementation: object, *args: Any, **options: Any) -> None:
    if str(attn_implementation).endswith("flash_attention_2"):
        stand_ins.ask_for("flash_attn")
        _clear_cached_probes()


def _patch_models(module: Any) -> None:
    if hasattr(module.PreTrainedModel, _CHOOSER):  # older releases decide on import, and need `--with flash_attn`
        patch.observe(module.PreTrainedModel, _CHOOSER, before=_ask_for_flash_attn)


def install() -> None:
    patch.when_imported("transformers.modeling_utils", _patch_models)
