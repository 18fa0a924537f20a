"""Pauses Python's garbage collector while many long-lived objects are made."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Scanning such objects again and again as they pile up can take longer than making them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():  # this makes them old, so that young collections pass over them
                gc.freeze()
                gc.unfreeze()
            gc.enable()
