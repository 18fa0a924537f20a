"""A layer that is still on the CPU when it has to work on a GPU."""

from __future__ import annotations

from drygpu.lint.flow.events import Forward, Mismatch
from drygpu.lint.flow.joins import EITHER
from drygpu.lint.flow.modules import DDP, DP, relocate
from drygpu.lint.flow.placed import CPU, Module
from drygpu.lint.questions import is_distributed, moved_to_none
from drygpu.lint.rule import Clean, Faulty, Rule


class ModuleNotMoved(Rule):
    kind = "module-not-moved"
    examples = (
        Faulty(
            """
            model = nn.Linear(4, 2).cuda()
            criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))  # <-
            criterion(model(torch.ones(3, 4).cuda()), torch.zeros(3).long().cuda())
            """
        ),
        Faulty(
            """
            class Lazy(nn.Module):
                def forward(self, x):
                    return nn.Linear(x.size(1), 2)(x)  # <-
            """
        ),
        Faulty(
            """
            norm = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(4))  # <-
            norm(torch.ones(2, 4))
            """,
            on_ranks=True,
        ),
        Faulty("DDP(nn.Linear(4, 2), device_ids=[local_rank])  # <-", on_ranks=True),
        Clean(
            """
            from accelerate import Accelerator

            model = nn.Linear(4, 2)
            Accelerator().prepare(model)
            model(torch.ones(3, 4).cuda())
            """
        ),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        layer = mismatch.layer
        if layer is None or (mismatch.origin and layer.device != CPU) or layer.is_late or moved_to_none(mismatch):
            return
        on_cpu = (module for module in self.it.calling if module.device == CPU and module.type != EITHER)
        whole = next((module for module in on_cpu if layer in module.tree()), layer)
        running = [frame.function for frame in self.it.frames if frame.function]
        made_late = any(each.receiver in self.it.calling and each.site == whole.site.function() for each in running)
        self.report(
            whole.site,
            f"{whole.site.brief} is never moved: it {mismatch.summary}.",
            "Make the layer in __init__, so that it moves and trains with the rest."
            if made_late
            else "Add .to(device).",
            crash=mismatch.site,
        )
        relocate(self.it, whole, mismatch.other.device, None)  # go on as if it were mended

    def on_wrap(self, wrapper: Module, inner: Module) -> None:
        if wrapper.type == DDP and wrapper.scatters and wrapper.first_device and _is_still_on_cpu(inner):
            message = "DistributedDataParallel is given device_ids, but the module is still on the CPU."
            fix = "Move the module with .to(device) before wrapping it."
            self.report(wrapper.site, message, fix, crash=wrapper.site)
            relocate(self.it, wrapper, wrapper.first_device, None)

    def on_forward(self, event: Forward) -> None:
        layer = event.module
        if layer.type == DP and layer.inner and _is_still_on_cpu(layer.inner) and layer.inner.has_weights():
            message = "DataParallel needs the module on its first GPU, but it is on the CPU."
            self.report(layer.site, message, "Add .cuda() or .to(device).", crash=event.call.site)
            relocate(self.it, layer, layer.first_device, None)
        converted = layer.noted("synchronised") or (layer.site if layer.type == "torch.nn.SyncBatchNorm" else None)
        if converted and layer.device == CPU and layer.state["eval"] is None and is_distributed(self.it):
            self.report(
                converted,
                "SyncBatchNorm is run on the CPU in training mode, but it works only on a GPU.",
                "Convert the model after this call, move it first, or make the call in eval mode.",
                crash=event.call.site,
            )


def _is_still_on_cpu(module: Module) -> bool:
    return module.device == CPU and not module.noted("moved to None")
