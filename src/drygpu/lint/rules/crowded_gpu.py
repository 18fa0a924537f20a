"""What goes to a bare "cuda" before `set_device` lands on the first GPU, from every rank."""

from __future__ import annotations

import ast

from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Placement
from drygpu.lint.flow.placed import Device
from drygpu.lint.flow.values import UNKNOWN
from drygpu.lint.questions import sees_one_gpu
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name


class CrowdedGpu(Rule):
    kind = "crowded-gpu"
    severity = "warning"
    examples = (
        Faulty(
            """
            table = torch.ones(1000).cuda()  # <-
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            """
        ),
        Clean("table = torch.ones(1000).cuda()", on_ranks=True),
    )

    def start(self) -> None:
        self._early: list[SourceNode] = []

    def on_placement(self, placement: Placement) -> None:
        is_only_a_question = placement.subject is UNKNOWN  # torch.cuda.current_device()
        if placement.device is FIRST and not is_only_a_question:
            self._early.append(placement.site)

    def on_set_device(self, device: Device, site: SourceNode) -> None:
        if device.index != "rank":
            return
        is_child = any(last_name(call.node) in ("spawn", "start_processes", "Process") for call in self.it.callers())
        for early in () if sees_one_gpu(self.it) else self._early:
            if not is_child or early.enclosing(ast.FunctionDef):
                self.report(
                    early,
                    f"{early.brief} runs before set_device, so every rank puts it on cuda:0.",
                    "Call torch.cuda.set_device first.",
                    related={"the rank's GPU is chosen here": site},
                    group=site,
                )
        self._early.clear()
