"""Patches a module that may still be running, because its own `import torch` is what started drygpu."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from drygpu.machine import patch


def when_complete(name: str, callback: Callable[[Any], None]) -> None:
    """As `patch.when_imported`, but a module that is running now is left to finish first."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not getattr(spec, "_initializing", False):
        patch.when_imported(name, callback)
        return

    class Watched(ModuleSpec):
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing":  # Python clears this flag when the module has run
                self.__class__ = ModuleSpec  # type: ignore[assignment]
                patch.when_imported(name, callback)

    spec.__class__ = Watched
