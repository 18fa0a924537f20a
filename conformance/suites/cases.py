"""Whole programs for one GPU, each with a bug and without it. They are listed in cases.toml."""

from __future__ import annotations

import functools
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # every optimizer imports it, which would take seconds in each worker

from conformance.suites import expectations
from conformance.verdicts import Verdicts, in_workers, same_outcome

_FOLDER = Path(__file__).parent.with_name("cases")

scores = same_outcome("programs that end as expected")


def _verdict(program: Path, memory_mib: int | None, expectation: dict[str, Any]) -> str:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if memory_mib:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((memory_mib << 20) / total)
    sys.argv = [str(program)]
    return expectations.check(lambda: runpy.run_path(str(program), run_name="__main__"), expectation)


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    calls = {
        f"{name}/{file}": functools.partial(_verdict, _FOLDER / name / file, case.get("memory_mib"), expectation)
        for name, case in expectations.read("cases.toml").items()
        for file, expectation in (("bug.py", case), ("fixed.py", {}))
    }
    return in_workers({name: call for name, call in calls.items() if is_wanted(name)}, alone=True)
