"""Every rank loads a checkpoint onto the GPU of the rank that saved it."""

from __future__ import annotations

from drygpu.idioms import RANK_WORDS
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.objects import Checkpoint, StateDict
from drygpu.lint.flow.placed import CPU, Tensor
from drygpu.lint.flow.values import UNKNOWN, constant, leaves
from drygpu.lint.questions import is_distributed, is_guarded_by, may_load_tensors, sees_one_gpu
from drygpu.lint.repairs import Repair, location_repair
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class LoadWithoutMapLocation(Rule):
    kind = "load-without-map-location"
    severity = "warning"
    calls = (".load_state_dict", "torch.load")
    examples = (
        Faulty(
            """
            model = nn.Linear(4, 2).to(device)
            if rank == 0:
                torch.save(model.state_dict(), "model.pt")
            dist.barrier()
            model.load_state_dict(torch.load("model.pt"))  # <-
            """,
            fixed='torch.load("model.pt", map_location="cpu")',
            on_ranks=True,
        ),
        Clean(
            """
            model = nn.Linear(4, 2).to(device)
            model.load_state_dict(torch.load(f"shard{rank}.pt"))
            if rank == 0:
                model.load_state_dict(torch.load("model.pt"))
            """,
            on_ranks=True,
        ),
    )

    def on_call(self, call: Call) -> None:
        if call.name == "torch.load":
            loaded, path = call.result, call.get(0, "f") or UNKNOWN
            on_gpu = isinstance(loaded, Tensor) and loaded.device is not None and loaded.device.index == "rank"
            if on_gpu and call.get(1, "map_location") is None and not path.varies and self._on_all_ranks(call.site):
                self._report(call.site, None)
            return
        checkpoint = call.get(0, "state_dict") if may_load_tensors(call) else None
        if not isinstance(checkpoint, Checkpoint) or checkpoint.mapped:
            return
        site, saved = checkpoint.site, checkpoint.saved
        may_start_unseen = saved is None and self.it.world.process_group is None
        on_ranks = is_distributed(self.it) or (may_start_unseen and site.source.mentions(r"init_process_group\("))
        if not on_ranks or sees_one_gpu(self.it) or constant(self.it.world.backend) == "gloo":
            return
        parts = list(leaves(saved)) if saved else []
        was_on_cpu = bool(parts) and all(isinstance(part, Tensor) and part.device == CPU for part in parts)
        was_on_cpu = was_on_cpu or any(isinstance(part, StateDict) and part.device == CPU for part in parts)
        if not (was_on_cpu or checkpoint.per_rank) and self._on_all_ranks(site):
            self._report(site, location_repair(site, call))

    def _on_all_ranks(self, site: SourceNode) -> bool:
        return not any(is_guarded_by(place, RANK_WORDS) for place in (site, *self.it.callers()))

    def _report(self, site: SourceNode, repair: Repair | None) -> None:
        self.report(
            site,
            f"On every rank, {site.brief} puts the tensors on the GPU that they were saved from, which fills up.",
            'Pass map_location="cpu", or the rank\'s own device.',
            group="torch.load",
            repair=repair,
        )
