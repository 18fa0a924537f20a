"""Named in PYTEST_PLUGINS by the bootstrap, so that `drygpu run -- pytest` has the plugin in any environment."""

from __future__ import annotations

import os

import pytest

from drygpu import pytest_plugin


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    others = [name for name in os.environ.pop("PYTEST_PLUGINS", "").split(",") if name and name != __name__]
    if others:
        os.environ["PYTEST_PLUGINS"] = ",".join(others)
    if pluginmanager.get_name(pytest_plugin) is None:
        pluginmanager.register(pytest_plugin, "drygpu")  # does nothing after `-p no:drygpu`
