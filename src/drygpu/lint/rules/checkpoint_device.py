"""Weights from elsewhere are loaded without `map_location`, so they go to whichever GPU they were saved from."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Mismatch
from drygpu.lint.flow.objects import Checkpoint
from drygpu.lint.questions import is_distributed, may_load_tensors
from drygpu.lint.repairs import Repair, location_repair
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class CheckpointDevice(Rule):
    kind = "checkpoint-device"
    severity = "warning"
    calls = (".load_state_dict",)
    examples = (
        Faulty(
            """
            def restore(model, path, device):
                model.load_state_dict(torch.load(path)["model"])  # <-
                return model.to(device)
            """
        ),
        Clean(
            """
            model = nn.Linear(4, 2).cuda()
            torch.save(model.state_dict(), "own.pt")
            model.load_state_dict(torch.load("own.pt"))
            """
        ),
    )

    def start(self) -> None:
        self._loads: dict[SourceNode, Repair | None] = {}

    def on_call(self, call: Call) -> None:
        checkpoint = call.get(0, "state_dict") if may_load_tensors(call) else None
        if isinstance(checkpoint, Checkpoint) and not checkpoint.mapped:
            is_own = checkpoint.saved is not None or checkpoint.site.source.mentions(r"torch\.save\(")
            if not (is_own or is_distributed(self.it) or self.it.world.saved or "assign" in call.kwargs):
                self._loads[checkpoint.site] = location_repair(checkpoint.site, call)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = mismatch.origin
        if origin and origin.how == "load" and not origin.holder:
            message = f"A tensor from {origin.site.brief} {mismatch.summary}."
            self.report(origin.site, message, "Pass map_location=device.", crash=mismatch.site, severity="error")

    def on_finish(self) -> None:
        for site in self._loads if self.it.world.uses_gpu or self.it.world.cpu_fallback else ():
            self.report(
                site,
                f"{site.brief} puts each tensor on the GPU that it was saved from, and fails if that GPU is not here.",
                'Pass map_location="cpu".',
                group="torch.load",
                repair=self._loads[site],
            )
