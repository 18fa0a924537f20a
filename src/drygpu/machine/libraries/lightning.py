"""Lightning starts a node's other ranks itself, unless LOCAL_RANK tells it that a launcher has done so."""

from __future__ import annotations

import os
from typing import Any

from drygpu.machine import patch
from drygpu.settings import LONE_RANK


def _unset_local_rank(*unused: Any) -> None:
    """`--nodes` sets LOCAL_RANK because other libraries need it. Lightning would then start no other ranks."""
    if LONE_RANK in os.environ and os.environ.pop(LONE_RANK) == os.environ.get("WORLD_SIZE"):
        os.environ.pop("LOCAL_RANK", None)


def _patch_environment(module: Any) -> None:
    patch.observe(module.LightningEnvironment, "__init__", before=_unset_local_rank)


def install() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        patch.when_imported(f"{package}.plugins.environments.lightning", _patch_environment)
