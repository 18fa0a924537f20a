"""Every rank chooses the same GPU by its number."""

from __future__ import annotations

from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Collective
from drygpu.lint.flow.modules import DDP
from drygpu.lint.flow.placed import Device, Module, tensors_in
from drygpu.lint.questions import is_guarded_by, needs_gpu_per_rank
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class DuplicateGpu(Rule):
    kind = "duplicate-gpu"
    examples = (
        Faulty('DDP(nn.Linear(4, 2).to("cuda:0"))  # <-', on_ranks=True),
        Clean(
            """
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
            dist.init_process_group("nccl")
            DDP(nn.Linear(4, 2).to("cuda:0"))
            """
        ),
    )

    def on_wrap(self, wrapper: Module, inner: Module) -> None:
        if wrapper.type == DDP:
            self._check(inner.device, inner.noted("moved"), wrapper.site)

    def on_collective(self, collective: Collective) -> None:
        if collective.call and collective.everyone:
            for tensor in tensors_in(*collective.call.values):
                self._check(tensor.device, tensor.placed_at, collective.site)

    def _check(self, device: Device | None, placed: SourceNode | None, crash: SourceNode) -> None:
        # FIRST itself is the current device that nobody has set, which missing-set-device reports.
        if not (device and placed and isinstance(device.index, int)) or device is FIRST:
            return
        if needs_gpu_per_rank(self.it) and not is_guarded_by(placed, "rank"):
            self.report(
                placed,
                f"{placed.brief} uses {device} on every rank, and NCCL refuses two ranks on one GPU.",
                'Give each rank its own: torch.device("cuda", int(os.environ["LOCAL_RANK"])).',
                crash=crash,
                group=str(device),
            )
