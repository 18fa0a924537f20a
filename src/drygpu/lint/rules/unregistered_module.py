"""Layers in a plain list or dict, which `.to()`, `parameters()` and `state_dict()` do not look into."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.lint.flow.events import Forward
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.modules import relocate
from drygpu.lint.flow.objects import Optimizer
from drygpu.lint.flow.placed import CPU, Module, modules_in
from drygpu.lint.flow.values import FALSE, UNKNOWN, Mapping, Sequence, leaves
from drygpu.lint.repairs import Repair, is_seen_to_crash, spelling_of_nn, wrap
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, targets_of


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
        found = next(_holders(self.it, event.module), None)
        if found is None:
            return
        owner, name, layer = found
        site = owner.containers[name]
        left_behind = owner.on_gpu and self._is_left_behind(owner, name, layer)
        has_weights = layer.built or layer.has_weights() or (layer.opaque and layer.on_gpu)
        # Layers that are moved by hand work, and then only an optimizer that misses them shows a fault.
        if not (has_weights and (left_behind or self._is_untrained(owner, name, layer))):
            return
        container, called, is_error = owner.attributes[name], event.call.site, left_behind and not layer.built
        plain, proper = ("dict", "ModuleDict") if isinstance(container, Mapping) else ("list", "ModuleList")
        self.report(
            site,
            f"self.{name} is a plain {plain}, so .to(), parameters() and state_dict() miss the layers in it.",
            f"Hold them in nn.{proper}.",
            crash=called if left_behind else None,
            related={"a layer is called here": None if left_behind else called},
            severity="error" if is_error else "warning",
            group=_class_around(site),
            explains=[layer.noted("moved"), layer.site],
            repair=_wrapped(site, container, proper) if is_error and is_seen_to_crash(self.it, called) else None,
        )
        if left_behind:
            relocate(self.it, layer, owner.device, None)  # go on as if it were mended, so that one bug is one finding

    def _is_left_behind(self, owner: Module, name: str, layer: Module) -> bool:
        moves = rf"self\.{name}\[.*\]\.(to|cuda)\(|\b(\w+) in .*self\.{name}\b.*\n.*\b\2\.(to|cuda)\("
        if self.it.alone and _class_around(owner.containers[name]).mentions(moves):
            return False  # a program would call that method first
        device = CPU if layer.built and not layer.noted("moved") else layer.device
        return bool(self.it.replicating or (owner.device and device and device.differs_from(owner.device)))

    def _is_untrained(self, owner: Module, name: str, layer: Module) -> bool:
        if owner not in self._trained or layer in self._trained or not self.it.world.uses_gpu:
            return False
        is_frozen = layer.frozen or layer.noted("eval") or self.it.world.grad is FALSE
        is_frozen = is_frozen or _class_around(owner.containers[name]).mentions("requires_grad")
        by_hand = rf"\.{name}\b.*(\n.*)?parameters\(|parameters\(.*\.{name}\b"
        return not (is_frozen or any(source.mentions(by_hand) for source in self.it.project.sources))


def _class_around(site: SourceNode) -> SourceNode:
    return site.at(site.enclosing(ast.ClassDef, ast.Module))


def _wrapped(site: SourceNode, container: Mapping | Sequence, proper: str) -> Repair | None:
    statement, nn = site.statement().node, site.source.whole.cached(spelling_of_nn)
    items = container.entries.values() if isinstance(container, Mapping) else container.row.items
    keys = container.entries if isinstance(container, Mapping) else ()
    fits = all(isinstance(item, Module) for item in items) and all(isinstance(key, str) for key in keys)
    if not (nn and fits and site.node in targets_of(statement)):
        return None
    if isinstance(statement.value, ast.Tuple) and "= (" not in site.lines:
        return None
    return wrap(site.at(statement.value), f"{nn}.{proper}({{it}})", changes_keys=True)


def _holders(it: Interpreter, running: Module) -> Iterator[tuple[Module, str, Module]]:
    """Each running module that holds this layer only in a plain container, with the container's name and item."""
    for owner in modules_in(*(frame.function.receiver or UNKNOWN for frame in it.frames if frame.function)):
        for name in owner.containers:
            for hidden in modules_in(*leaves(owner.attributes.get(name, UNKNOWN))):
                if running in hidden.tree() and running not in owner.tree():
                    yield owner, name, hidden
