"""Without `torch.cuda.set_device`, the current device of every rank is cuda:0."""

from __future__ import annotations

from drygpu.idioms import OBJECT_COLLECTIVES
from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.distributed import on_default_group
from drygpu.lint.flow.events import Collective
from drygpu.lint.flow.modules import DP
from drygpu.lint.flow.placed import Module, tensors_in
from drygpu.lint.questions import needs_gpu_per_rank
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class MissingSetDevice(Rule):
    kind = "missing-set-device"
    examples = (
        Faulty(
            """
            dist.init_process_group("nccl")  # <-
            results = [None] * dist.get_world_size()
            dist.all_gather_object(results, "done")
            """
        ),
        Faulty(
            """
            def main():
                dist.init_process_group(backend="nccl")  # <-
                return DDP(nn.Linear(4, 2).cuda())
            """
        ),
        Clean(
            """
            dist.init_process_group("nccl")
            local_rank = int(os.environ["LOCAL_RANK"])
            DDP(nn.Linear(4, 2).to(local_rank), device_ids=[local_rank])
            """
        ),
    )

    def on_collective(self, collective: Collective) -> None:
        if collective.call is None or not on_default_group(collective):
            return
        uses_current_device = collective.name in OBJECT_COLLECTIVES and "device" not in collective.call.kwargs
        if uses_current_device and self.it.world.current_device is FIRST:
            self._report(f"{collective.name} goes through", collective.site, None)
        for tensor in tensors_in(*collective.call.values):
            if tensor.device is FIRST and tensor.origin:
                self._report(f"{tensor.origin.site.brief} uses", collective.site, tensor.origin.site)

    def on_wrap(self, wrapper: Module, inner: Module) -> None:
        moved = inner.noted("moved")
        if wrapper.type != DP and inner.device is FIRST and moved:
            self._report(f"{moved.brief} uses", wrapper.site, moved)

    def _report(self, what: str, crash: SourceNode, placed: SourceNode | None) -> None:
        started = self.it.world.process_group
        if isinstance(started, SourceNode) and needs_gpu_per_rank(self.it):
            self.report(
                started,
                f"No rank has called torch.cuda.set_device, so {what} cuda:0 on all of them.",
                'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before init_process_group.',
                crash=crash,
                related={"the current device is used here": placed if placed != crash else None},
                explains=[placed],
            )
