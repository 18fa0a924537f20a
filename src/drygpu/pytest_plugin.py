"""`pytest --drygpu N`. Without that option, and outside `drygpu run`, this declares its options and stays idle."""

from __future__ import annotations

import os

import pytest

from drygpu.launch import option_values
from drygpu.settings import VARIABLE


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("drygpu", "virtual GPUs").addoption
    add("--drygpu", type=option_values.gpus, metavar="N", help="run the tests on N virtual GPUs")
    add("--drygpu-model", type=option_values.gpu_model, metavar="NAME", help="the GPUs' model (default: A100)")
    add("--drygpu-memory", type=option_values.memory, metavar="SIZE", help="each GPU's memory (default: the model's)")
    add("--drygpu-shapes-only", action="store_true", help="give large tensors a shape and no values")
    add("--drygpu-report", metavar="FILE", help="write the findings of all tests as JSON")
    add("--drygpu-strict", action="store_true", help="fail a test that passes with a finding")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest is read, since one may ask torch about CUDA."""
    _start(early_config, early_config.known_args_namespace, early=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "drygpu(ranks): run the test on that many ranks, with the process group ready")
    _start(config, config.option, early=False)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.pluginmanager.has_plugin("drygpu-diagnosis"):
        for item in items:
            if item.get_closest_marker("drygpu"):
                item.add_marker(pytest.mark.skip(reason="runs on several ranks, which needs --drygpu N"))


def _start(config: pytest.Config, options: object, *, early: bool) -> None:
    if config.pluginmanager.has_plugin("drygpu-diagnosis"):
        return
    if getattr(options, "drygpu", None) is not None or os.environ.get(VARIABLE):
        from drygpu.testing import activation

        activation.activate(config, options, early=early)
    elif any(
        getattr(options, f"drygpu_{name}", None) for name in ("model", "memory", "shapes_only", "report", "strict")
    ):
        raise pytest.UsageError("the --drygpu-* options need --drygpu N")
