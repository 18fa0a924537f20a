"""Layers in a plain list or dict, which `.to()`, `parameters()` and `state_dict()` do not look into."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Forward
from drygpu.lint.flow.joins import EITHER
from drygpu.lint.flow.modules import relocate
from drygpu.lint.flow.objects import Optimizer
from drygpu.lint.flow.placed import Module, modules_in
from drygpu.lint.flow.values import FALSE, UNKNOWN, Mapping, Sequence, Value, leaves
from drygpu.lint.repairs import Repair, is_seen_to_crash, spelling_of_nn, wrap
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site


class UnregisteredModule(Rule):
    kind = "unregistered-module"
    examples = (
        Faulty(
            """
            class Stack(nn.Module):
                def __init__(self, depth):
                    super().__init__()
                    self.layers = [nn.Linear(4, 4) for _ in range(depth)]  # <-

                def forward(self, x):
                    for layer in self.layers:
                        x = layer(x)
                    return x

            Stack(2).cuda()(torch.ones(3, 4, device="cuda"))
            """,
            fixed="self.layers = nn.ModuleList([nn.Linear(4, 4) for _ in range(depth)])",
        ),
        Faulty(
            """
            class Heads(nn.Module):
                def __init__(self, sizes):
                    super().__init__()
                    self.heads = {}  # <-
                    for task, size in sizes.items():
                        self.heads[task] = nn.Sequential(nn.ReLU(), nn.Linear(4, size))

                def forward(self, x, task):
                    return self.heads[task](x)
            """
        ),
        Clean(
            """
            class Indexed(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
                    self.order = [self.second, nn.ReLU(), self.first]

                def forward(self, x):
                    for layer in self.order:
                        x = layer(x)
                    return x
            """
        ),
        Clean(
            """
            class Named(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layers = []
                    for number in range(3):
                        layer = nn.Linear(4, 4)
                        self.add_module(f"layer{number}", layer)
                        self.layers.append(layer)

                def forward(self, x):
                    return [layer(x) for layer in self.layers]
            """
        ),
    )

    def start(self) -> None:
        self._trained: set[Module] = set()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._trained |= optimizer.modules

    def on_forward(self, event: Forward) -> None:
        owner, layer = self.it.receiver, event.module
        found = _holder_of(owner, layer)
        if not (isinstance(owner, Module) and found and (layer.built or layer.has_weights())):
            return
        name, site = found
        cls = site.at(site.enclosing(ast.ClassDef, ast.Module))
        on_gpu = owner.on_gpu
        apart = bool(owner.device and layer.device and layer.device.differs_from(owner.device))
        moves = rf"self\.{name}\[.*\]\.(to|cuda)\(|(\w+) in .*self\.{name}\b.*\n.*\b\2\.(to|cuda)\("
        is_moved_elsewhere = self.it.alone and cls.mentions(moves)  # by a method that a program would call first
        left_behind = on_gpu and (apart or self.it.replicating is not None) and not is_moved_elsewhere
        frozen = layer.frozen or layer.noted("eval") or self.it.world.grad is FALSE
        untrained = (
            owner in self._trained and layer not in self._trained and not (frozen or cls.mentions("requires_grad"))
        )
        # Layers that are moved by hand work, and only an optimizer that misses them shows a fault.
        if not (left_behind or (untrained and self.it.world.uses_gpu and not self._is_trained_by_hand(name))):
            return
        container = owner.attributes[name]
        plain, proper = ("dict", "ModuleDict") if isinstance(container, Mapping) else ("list", "ModuleList")
        self.report(
            site,
            f"self.{name} is a plain {plain}, so .to(), parameters() and state_dict() miss the layers in it.",
            f"Hold them in nn.{proper}.",
            crash=event.call.site if left_behind else None,
            related={"a layer is called here": None if left_behind else event.call.site},
            severity="error" if left_behind and not layer.built else "warning",
            group=cls,
            explains=[layer.noted("moved")],
            repair=_wrapped(site, container, proper) if apart and is_seen_to_crash(self.it, event.call.site) else None,
        )
        if left_behind:
            relocate(self.it, layer, owner.device, None)  # go on as if it were mended, so that one bug is one finding

    def _is_trained_by_hand(self, name: str) -> bool:
        return any(
            source.mentions(rf"\.{name}\b.*(\n.*)?parameters\(|parameters\(.*\.{name}\b")
            for source in self.it.project.sources
        )


def _wrapped(site: Site, container: Mapping | Sequence, proper: str) -> Repair | None:
    statement, nn = site.statement().node, site.source.whole.cached(spelling_of_nn)
    items = container.entries.values() if isinstance(container, Mapping) else container.row.items
    keys = container.entries if isinstance(container, Mapping) else ()
    fits = all(isinstance(item, Module) for item in items) and all(isinstance(key, str) for key in keys)
    if not (nn and fits and site.node in getattr(statement, "targets", [getattr(statement, "target", None)])):
        return None
    if isinstance(statement.value, ast.Tuple) and "= (" not in site.lines:
        return None
    return wrap(site.at(statement.value), f"{nn}.{proper}({{it}})", changes_keys=True)


def _holder_of(owner: Value | None, layer: Module) -> tuple[str, Site] | None:
    """The attribute of `owner` that hides `layer` in a plain container, and the line that sets that attribute."""
    if not (isinstance(owner, Module) and owner.containers):
        return None
    for name, site in owner.containers.items():
        hidden = modules_in(*leaves(owner.attributes.get(name, UNKNOWN)))
        if any(leaf is layer or (leaf.type == EITHER and layer in leaf.tree()) for leaf in hidden):
            return (name, site) if layer not in owner.tree() else None
    return None
