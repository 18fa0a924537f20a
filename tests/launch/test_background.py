"""The verdict on what a program leaves running does not depend on the instant at which drygpu looks."""

import itertools
import os
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from drygpu.launch import background, processes
from drygpu.launch.collect import Ending

NOTHING_RECORDED = SimpleNamespace(refresh=lambda: None, has_failed=lambda: False, lives=SimpleNamespace(running=[]))
ENDED_ONE = ("The program left a process running, which drygpu ended.",)
BUSY, IDLE = ("sh", "-c", "while :; do :; done"), ("sleep", "600")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(processes.children, "announce", lambda pids, number: None)  # there is no run to record it in
    started = []

    def start_process(command):
        started.append(subprocess.Popen(command))
        return psutil.Process(started[-1].pid)

    yield start_process
    for child in started:
        child.kill()
        child.wait()


def await_background(find):
    left = background.Background(NOTHING_RECORDED, find, print)
    while not left.is_over():
        time.sleep(0.01)
    return left


@pytest.mark.parametrize("exits_at", range(5))
def test_a_helper_is_not_blamed_while_it_exits(start, exits_at):
    """A process that exits is running, and has no command line any more."""
    helper, looks = start(BUSY), itertools.count()

    def find():
        look = next(looks)
        helper.cmdline = lambda: ["python", "-c", "import multiprocessing.resource_tracker"] if look < exits_at else []
        return [helper] if look < exits_at + 3 else []

    assert await_background(find).end(0) == Ending()


def test_a_monitor_that_wakes_as_the_wait_ends_is_not_blamed(start):
    monitor = start(IDLE)
    left = await_background(lambda: [monitor])
    monitor.status = lambda: psutil.STATUS_RUNNING
    assert left.end(0) == Ending(notes=ENDED_ONE)


@pytest.mark.parametrize("missed_at", [None, 0, 1, 2])
def test_work_that_outlasts_the_wait_is_a_gap_even_if_one_look_misses_it(start, monkeypatch, missed_at):
    monkeypatch.setattr(background, "_LONGEST_PREPARATION", 0.2)
    worker, looks = start(BUSY), itertools.count()
    worker.cmdline = lambda: ["/bin/tar", "xf", "data.tar"]
    ending = await_background(lambda: [] if next(looks) == missed_at else [worker]).end(0)
    [finding] = ending.findings
    assert finding.kind == "not-checked" and "ended `tar xf data.tar` while it was still working" in finding.message
    assert ending.notes == ENDED_ONE


def test_a_process_without_a_command_line_is_named_by_its_id():
    process = psutil.Process()
    process.cmdline = list
    assert background.describe([process]) == f"process {os.getpid()}"
