"""PyTorch's own suite `torch.testing._internal.distributed.distributed_test`, on backend nccl with two ranks.

The ranks are forked, where the suite would spawn them, so that torch is imported once.
"""

from __future__ import annotations

import functools
import json
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from conformance.verdicts import UNKNOWN, Verdicts, same_outcome

_RANKS = 2
_SECONDS = 300  # for one test
_PROGRESS = Path("progress.json")  # drygpu ends the run at a hang, and the next run goes on from here

scores = same_outcome("tests that pass")


@functools.cache
def _suite() -> Any:
    os.environ.update(BACKEND="nccl", WORLD_SIZE=str(_RANKS), MASTER_ADDR="127.0.0.1")
    # The import asks about the GPUs, and a real answer would deny CUDA to the forks.
    with (
        mock.patch.multiple("torch.cuda", is_available=lambda: True, device_count=lambda: _RANKS),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (8, 0)),
        mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
    ):
        import torch._dynamo  # noqa: F401
        from torch.testing._internal.distributed import distributed_test
    # With torchvision, some tests also train ResNet-50 on images of a million pixels, which takes a CPU too long.
    distributed_test.HAS_TORCHVISION = False
    return distributed_test


def _verdict(case: Any, name: str) -> str:
    suite, forks = _suite(), multiprocessing.get_context("fork")
    suite.initialize_temp_directories()
    suite.Barrier.init()
    pipes = [forks.Pipe() for _ in range(_RANKS)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            forks.Process(target=case._run, args=(rank, name, f"{folder}/store", theirs))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + _SECONDS
        while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                break
            multiprocessing.connection.wait(alive, 1)
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
    suite.cleanup_temp_dir()
    if errors := [ours.recv() for ours, _ in pipes if ours.poll()]:
        return "failed: " + " ".join(errors[0].partition("To execute this test")[0].split())[-300:]
    if any(skip.exit_code in statuses for skip in suite.TEST_SKIPS.values()):
        return UNKNOWN
    return "ok" if statuses == [0] * _RANKS else f"failed: the ranks' exit statuses were {statuses}"


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    suite = _suite()
    case = type("OnNccl", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    verdicts = json.loads(_PROGRESS.read_text()) if _PROGRESS.exists() else {}
    for name in dir(case):
        if name.startswith("test_") and is_wanted(name) and name not in verdicts:
            _PROGRESS.write_text(json.dumps(verdicts | {name: "failed: drygpu proved a hang"}))
            skipped = getattr(getattr(case, name), "__unittest_skip__", False)
            verdicts[name] = UNKNOWN if skipped else _verdict(case, name)
    return verdicts
