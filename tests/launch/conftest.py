"""Fixtures for testing the launcher. Most programs here never import torch, which keeps them quick."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv
from pathlib import Path

import psutil
import pytest

import drygpu as package


class Place:
    """A working folder with a user's environment."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    def call(self, *command, env=None, **options):
        options = {"cwd": self.folder, "input": "", "capture_output": True, "text": True, **options}
        return subprocess.run(list(map(str, command)), env=self.environment | (env or {}), **options)

    def drygpu(self, *arguments, **options):
        return self.call(sys.executable, "-m", "drygpu", *arguments, **options)

    def start(self, *arguments):
        """`drygpu` in a process group of its own, as a shell would start it."""
        return subprocess.Popen(
            [sys.executable, "-m", "drygpu", *arguments],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def report(self, name="report.json"):
        return json.loads((self.folder / name).read_text())


@pytest.fixture(scope="session")
def place_in(tmp_path_factory):
    def make(name):
        dropped = (
            "DRYGPU_SETTINGS",
            "DRYGPU_OWNER",
            "PYTEST_",
            "PYTHONUNBUFFERED",
            "NO_COLOR",
            "FORCE_COLOR",
            "CUDA_VISIBLE_DEVICES",
        )
        environment = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
        return Place(tmp_path_factory.mktemp(name), environment | {"OMP_NUM_THREADS": "1"})

    return make


@pytest.fixture
def here(place_in):
    return place_in("work")


@pytest.fixture(scope="session")
def eventually():
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    return wait_until


@pytest.fixture(scope="session")
def alive():
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return is_alive


@pytest.fixture(scope="session")
def source_root():
    """The folder that holds the package under test."""
    return Path(package.__file__).parents[1]


@pytest.fixture(scope="session")
def make_environment(tmp_path_factory):
    """make_environment(borrow=True) -> (python, site-packages) of a new environment, which may borrow our packages."""

    def make(*, borrow):
        folder = tmp_path_factory.mktemp("other env é")
        venv.create(folder, symlinks=True)
        site_packages = next(folder.glob("lib/python*/site-packages"))
        if borrow:
            (site_packages / "zz-borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        return folder / "bin" / "python", site_packages

    return make
