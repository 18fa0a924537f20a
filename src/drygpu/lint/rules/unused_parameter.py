"""DistributedDataParallel waits for a gradient for every parameter, even for a layer that nothing calls."""

from __future__ import annotations

import re
from collections import Counter

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import DDP
from drygpu.lint.flow.names import lineage
from drygpu.lint.flow.placed import Module
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_REACHES_LAYERS_UNNAMED = r"getattr\(|children\(|modules\(|_modules|requires_grad|self\.(named_)?parameters\("


class UnusedParameter(Rule):
    kind = "unused-parameter"
    calls = (".backward",)
    examples = (
        Faulty(
            """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.body = nn.Linear(4, 4)
                    self.pooler = nn.Linear(4, 4)  # <-

                def forward(self, x):
                    return self.body(x)

            model = DDP(Net().to(device))
            for _ in range(2):
                model(torch.ones(2, 4, device=device)).sum().backward()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.body, self.pooler = nn.Linear(4, 4), nn.Linear(4, 4)

                def forward(self, x):
                    return self.body(x)

            model = DDP(Net().to(device), find_unused_parameters=True)
            for _ in range(2):
                model(torch.ones(2, 4, device=device)).sum().backward()
            """,
            on_ranks=True,
        ),
    )

    def on_call(self, call: Call) -> None:
        for wrapper in (step.module for step in call.graph if self.it.loops and step.module.type == DDP):
            if not (wrapper.made.open or {"find_unused_parameters", "static_graph"} & wrapper.made.kwargs.keys()):
                self._judge(wrapper, call.site)

    def _judge(self, wrapper: Module, backward: SourceNode) -> None:
        tree = wrapper.tree()
        sources = {backward.source, wrapper.site.source, *(part.cls.scope.source for part in tree if part.cls)}
        if any(source.mentions(_REACHES_LAYERS_UNNAMED) for source in sources):
            return
        words = [source.whole.cached(_words) for source in sources]
        holders = Counter(child for part in tree for child in part.children())
        for part in tree:
            # Only direct subclasses of nn.Module are judged, because another base class might use the layer.
            is_whole = part.cls and not part.opaque and lineage(self.it, part.cls)[1:] == ["torch.nn.Module"]
            for name, layer in part.attributes.items() if is_whole else ():
                is_layer = isinstance(layer, Module) and layer.weighted and holders[layer] == 1
                if is_layer and sum(counts[name] for counts in words) == 1:
                    self.report(
                        layer.site,
                        f"Nothing uses self.{name}, so DistributedDataParallel never gets its gradient and fails in "
                        "the second step.",
                        "Remove the layer, freeze it with requires_grad_(False), or pass find_unused_parameters=True.",
                        related={"the model is wrapped here": wrapper.site},
                        group=wrapper.site,
                    )


def _words(file: SourceNode) -> Counter[str]:
    return Counter(re.findall(r"\w+", file.lines))
