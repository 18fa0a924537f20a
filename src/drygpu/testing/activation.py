"""Decides what this pytest process is, and registers the plugins for that part.

A *host* was given --drygpu and runs its own arbiter; each xdist worker is one. A *guest* is below `drygpu run`,
whose launcher has the arbiter and gives the verdict. A *rank* is one process of a test that is marked `drygpu`.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

import pytest

from drygpu import config as configuration
from drygpu.launch.collect import Collector
from drygpu.launch.report_file import ReportFile
from drygpu.machine import bootstrap
from drygpu.machine.start import children, startup
from drygpu.protocol import records
from drygpu.protocol.status import Refusal
from drygpu.settings import Settings, SetupError
from drygpu.testing import rank
from drygpu.testing.diagnosis import Diagnosis
from drygpu.testing.isolation import Isolation
from drygpu.testing.noticing import Noticing
from drygpu.testing.ranks import Ranks
from drygpu.testing.summary import Summary

if TYPE_CHECKING:
    from drygpu.launch.host import Host

_HOSTED = "DRYGPU_PYTEST_HOST"  # the folder of a run that pytest hosts, as opposed to `drygpu run`
_TOO_LATE = (
    "--drygpu comes too late: {}, so tests may already have been told that there is no GPU. "
    "Run `drygpu run -- pytest` instead, which starts before pytest does."
)


def activate(config: pytest.Config, options: Any, *, early: bool) -> None:
    plugins = config.pluginmanager
    if job := os.environ.pop(rank.JOB, None):
        plugins.register(rank.Rank(job), "drygpu-diagnosis")
        return
    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    try:
        wanted = configuration.load(config.rootpath)
        report_file = ReportFile(options.drygpu_report) if options.drygpu_report else None
        settings = Settings.from_environment()
        host = None
        if settings is None or not _stays_guest(settings, options):
            host = _host(config, options, early=early)
            settings = host.settings
            patches.setenv(_HOSTED, host.session.folder)
    except (SetupError, Refusal, configuration.ConfigError) as error:
        raise pytest.UsageError(f"drygpu: {error}") from error
    records.start(settings)
    patches.setenv(children.OWNER, str(os.getpid()))
    collector = (
        Collector(settings, wanted, host.session.arbiter) if host else Collector(settings, wanted, owner=os.getpid())
    )
    diagnosis = Diagnosis(collector, host, Noticing(patches), strict=options.drygpu_strict)
    plugins.register(diagnosis, "drygpu-diagnosis")
    plugins.register(Ranks(settings), "drygpu-ranks")
    if options.drygpu is not None:
        plugins.register(Isolation(), "drygpu-isolation")
    if host or report_file:
        plugins.register(Summary(settings, report_file, diagnosis.last_report, decides=bool(host)), "drygpu-summary")


def _stays_guest(outer: Settings, options: Any) -> bool:
    if options.drygpu is None:
        return True
    if os.environ.get(_HOSTED) == outer.folder and "torch" not in sys.modules:
        return False
    asked = {"gpus": options.drygpu, "gpu_model": options.drygpu_model, "memory": options.drygpu_memory}
    for name, value in asked.items():
        if value not in (None, getattr(outer, name)):
            option = "--" + name.replace("_", "-")
            raise SetupError(f"the run around pytest has other GPUs. Give `drygpu run` {option} {value}.")
    if options.drygpu_shapes_only and not outer.shapes_only:
        raise SetupError("the run around pytest computes every value. Give `drygpu run` --shapes-only.")
    return True


def _host(config: pytest.Config, options: Any, *, early: bool) -> Host:
    if "torch" in sys.modules:
        culprit = "a plugin or the caller of pytest.main" if early else "a conftest.py, before it loaded this plugin"
        raise SetupError(_TOO_LATE.format(f"torch was imported by {culprit}"))
    if os.name != "posix":
        raise SetupError("--drygpu needs Linux or macOS. On Windows, use WSL2.")
    # A guest may be of an environment that lacks what these import.
    from drygpu.launch.host import Host
    from drygpu.machine.start import build

    capture = config.pluginmanager.get_plugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled if capture else contextlib.nullcontext

    def say(message: str) -> None:
        with uncaptured():
            print(f"drygpu: {message}", file=sys.stderr, flush=True)

    with uncaptured():  # a first build shows its progress line
        build.prepare()
    model = options.drygpu_model or Settings().gpu_model
    host = Host(Settings(options.drygpu, model, options.drygpu_memory, shapes_only=options.drygpu_shapes_only))
    config.add_cleanup(host.close)
    startup.failure_listeners[:] = [say]
    bootstrap.activate()
    return host
