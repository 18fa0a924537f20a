"""A new layer that is put into a model after the model was moved."""

from __future__ import annotations

from drygpu.lint.flow.events import Assignment, Forward, Mismatch
from drygpu.lint.flow.modules import DDP
from drygpu.lint.flow.placed import CPU, Module
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class LayerReplaced(Rule):
    kind = "layer-replaced"
    examples = (
        Faulty(
            """
            from torchvision.models import resnet18

            def build(classes, device):
                model = resnet18().to(device)
                model.fc = nn.Linear(512, classes)  # <-
                return model
            """
        ),
        Faulty(
            """
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
            model[1] = nn.Linear(4, 2)  # <-
            model(torch.ones(1, 4).cuda())
            """
        ),
        Clean(
            """
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
            model[0] = nn.Identity()
            model[1] = nn.Linear(4, 2)
            model.cuda()(torch.ones(1, 4).cuda())
            """
        ),
    )

    def start(self) -> None:
        self._late: list[tuple[Assignment, SourceNode]] = []

    def on_assignment(self, event: Assignment) -> None:
        owner, layer = event.owner, event.value
        if not (isinstance(layer, Module) and layer.device == CPU):
            return
        moved = owner.noted("moved")
        if moved and owner.on_gpu and not self.it.alone and _has_weights_on_cpu(layer):
            self._late.append((event, moved))
            for part in layer.tree():
                part.is_late = True

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin, owner = mismatch.origin, mismatch.layer
        if origin and owner and owner.on_gpu and mismatch.stray.device == CPU:
            self.report(
                origin.site,
                f"{origin.site.brief} is set after the module was moved: it {mismatch.summary}.",
                "Make the new tensor on the module's device.",
                crash=mismatch.site,
            )

    def on_forward(self, event: Forward) -> None:
        if event.outermost and self._late:
            self._judge(event.call.site, set(event.module.tree()))

    def on_wrap(self, wrapper: Module, inner: Module) -> None:
        if wrapper.type == DDP:
            self._judge(wrapper.site, set(inner.tree()))

    def on_finish(self) -> None:
        self._judge(None, None)

    def _judge(self, crash: SourceNode | None, running: set[Module] | None) -> None:
        late, self._late = self._late, []
        for event, moved in late:
            layer, owner = event.value, event.owner
            assert isinstance(layer, Module)
            if _has_weights_on_cpu(layer) and owner.device != CPU and (running is None or owner in running):
                self.report(
                    event.site,
                    f"The new layer of {event.site.brief} is on the CPU, but the model was moved to {owner.device}.",
                    "Replace the layer before the move, or move the new layer too.",
                    crash=crash,
                    related={"the model is moved here": moved},
                    group=moved,
                )
            elif _has_weights_on_cpu(layer):
                self._late.append((event, moved))


def _has_weights_on_cpu(layer: Module) -> bool:
    return any(part.device == CPU and part.has_own_weights() for part in layer.tree())
