"""Pauses Python's garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused(*, for_long_lived: bool = True) -> Iterator[None]:
    """Scanning long-lived objects again and again as they pile up can take longer than making them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if for_long_lived and not gc.get_freeze_count():  # this makes them old, so young collections skip them
                gc.freeze()
                gc.unfreeze()
            gc.enable()
