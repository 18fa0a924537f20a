"""Keeps one test's sticky CUDA error, current device and streams from reaching the next."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest


class Isolation:
    def __init__(self) -> None:
        # The devices chosen on purpose for many tests: at import, then by each living fixture of a wider scope.
        self._chosen: dict[object, int] = {}

    def pytest_collection_finish(self) -> None:
        self._chosen[None] = _current_device()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        before = _current_device()
        yield
        if fixturedef.scope != "function" and (after := _current_device()) != before:
            self._chosen[fixturedef] = after

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._chosen.pop(fixturedef, None)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, None]:
        self._reset(_current_device())  # or the test's sticky error would make a fixture's clean-up fail
        yield
        self._reset(next(reversed(self._chosen.values()), 0))

    def _reset(self, device: int) -> None:
        if "torch" in sys.modules and (install := sys.modules.get("drygpu.machine.start.install")):
            install.reset()
            if device:
                sys.modules["torch"].cuda.set_device(device)


def _current_device() -> int:
    """Without initialising CUDA, which would break a later fork."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else 0
