"""The two steps around `import torch` in a process of a run. If either fails, the process ends there."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator

from drygpu.protocol import records, status
from drygpu.protocol.events import Broken
from drygpu.settings import VARIABLE, Settings, SetupError

# Each gets the message before this process ends. A process that hosts its own run has no launcher to print it.
failure_listeners: list[Callable[[str], None]] = []


def before_torch(text: str) -> None:
    with or_exit():
        _start(text)
        from drygpu.machine.start import install, stack_dump

        stack_dump.stop_at_exit()
        install.before_torch()


def after_torch(text: str) -> None:
    with or_exit():
        _install(_start(text))


def now(settings: Settings) -> None:
    """Both steps and the import between them, for a caller that can handle a SetupError."""
    from drygpu.machine.start import children, install, stack_dump

    children.install(settings.to_environment()[VARIABLE])
    stack_dump.stop_at_exit()
    if "torch" not in sys.modules:
        install.before_torch()
    import torch  # noqa: F401

    _install(settings)


def _install(settings: Settings) -> None:
    from drygpu.machine.start import install, stack_dump

    install.install(settings)
    stack_dump.install(settings)


def _start(text: str) -> Settings:
    settings = Settings.from_text(text)
    records.start(settings)
    return settings


@contextlib.contextmanager
def or_exit() -> Iterator[None]:
    """End the process on an error. The program could catch an exception, and go on half-patched or on the CPU."""
    try:
        yield
    except SetupError as error:
        _exit(str(error))
    except Exception:
        _exit(f"a bug in drygpu stopped it from setting up the devices:\n{traceback.format_exc()}")


def _exit(message: str) -> None:
    try:
        if not records.write(Broken(message)):  # otherwise the launcher says it, once for all ranks
            print(f"drygpu: {message}", file=sys.stderr)
        for say in failure_listeners:
            say(message)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status.CANNOT_WORK)
