"""Short programs that each probe one rule of CUDA's. They are in probes.toml."""

from __future__ import annotations

import ast
import functools
import gc
import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conformance.suites import expectations
from conformance.verdicts import ON_ORACLE, UNKNOWN, Verdicts, count_gpus, in_workers, same_outcome
from drygpu.machine import compat

_USES_SECOND_GPU = re.compile(
    r"\bg1\b|cuda:1|DataParallel|comm\.|device_count|(device|cuda|stream|\w+_(allocated|state))\(1\)"
)

scores = same_outcome("expectations that hold")


def _random(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    fill = torch.rand if dtype.is_floating_point or dtype.is_complex else torch.zeros
    return fill(shape, dtype=dtype).to(device)


class _Unasserted(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.Expr:
        return ast.Expr(node.test)


def _verdict(probe: dict[str, Any]) -> str:
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "np": np, "io": io}
    devices = {"c": "cpu", "g0": "cuda:0", "g1": "cuda:1"}
    names |= {name: functools.partial(_random, device) for name, device in devices.items()}
    if ON_ORACLE and probe.get("needs_gpu"):
        return UNKNOWN
    if not compat.since(tuple(map(int, probe.get("since", "0.0").split(".")))):
        if "earlier" not in probe:
            return UNKNOWN
        probe = probe | probe["earlier"]
    if probe["area"] == "memory":
        gc.collect()  # an earlier probe's tensors must not be freed while this one counts
    # The oracle computes no values. It runs the `assert` statements' calls, and their outcome is not looked at.
    code = ast.fix_missing_locations(_Unasserted().visit(ast.parse(probe["code"]))) if ON_ORACLE else probe["code"]
    return expectations.check(lambda: exec(compile(code, probe["id"], "exec"), names), probe)


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    probes = [probe for probe in expectations.read("probes.toml")["probe"] if is_wanted(probe["id"])]
    verdicts = {}
    if count_gpus() < 2:
        verdicts = {probe["id"]: UNKNOWN for probe in probes if _USES_SECOND_GPU.search(probe["code"])}
    for alone in (False, True):
        chosen = [probe for probe in probes if probe.get("isolated", False) == alone and probe["id"] not in verdicts]
        verdicts |= in_workers({probe["id"]: functools.partial(_verdict, probe) for probe in chosen}, alone=alone)
    return verdicts
