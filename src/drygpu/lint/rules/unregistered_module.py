"""Layers in a plain list or dict, which `.to()`, `parameters()` and `state_dict()` do not look into."""

from __future__ import annotations

import ast

from drygpu.lint.edits import Edit, replace, spelling_of_nn
from drygpu.lint.flow.events import Forward
from drygpu.lint.flow.joins import EITHER
from drygpu.lint.flow.modules import relocate
from drygpu.lint.flow.values import FALSE, UNKNOWN, Mapping, Module, Value, leaves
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

    def on_forward(self, event: Forward) -> None:
        owner, layer = self.it.receiver, event.module
        found = _holder_of(owner, layer)
        if not (isinstance(owner, Module) and found and layer.has_weights()):
            return
        name, site = found
        moved = layer.device is None or layer.device.is_gpu
        elsewhere = bool(layer.device and owner.device and layer.device.differs_from(owner.device))
        frozen = "frozen" in layer.state or layer.noted("eval") or self.it.world["grad"] is FALSE
        frozen = frozen or "requires_grad" in site.at(site.enclosing(ast.ClassDef) or site.node).lines
        if moved and frozen and not elsewhere:
            return  # kept out of the checkpoint on purpose, and moved by hand
        container = owner.attributes[name]
        plain, proper = ("dict", "ModuleDict") if isinstance(container, Mapping) else ("list", "ModuleList")
        self.report(
            site,
            f"self.{name} is a plain {plain}, so .to(), parameters() and state_dict() miss the layers in it.",
            f"Hold them in nn.{proper}.",
            crash=event.call.site if elsewhere else None,
            related={"a layer is called here": None if elsewhere else event.call.site},
            edits=_wrapped(site, container, proper),
            changes_keys=True,
            severity="error" if elsewhere else "warning",
        )
        relocate(self.it, layer, owner.device, None)  # go on as if it were mended, so that one bug is one finding


def _wrapped(site: Site, container: Value, proper: str) -> tuple[Edit, ...]:
    statement, nn = site.statement().node, spelling_of_nn(site.source)
    items = container.entries.values() if isinstance(container, Mapping) else container.row.items  # type: ignore[attr-defined]
    keys = container.entries if isinstance(container, Mapping) else ()
    fits = all(isinstance(item, Module) for item in items) and all(isinstance(key, str) for key in keys)
    if not (nn and fits and site.node in getattr(statement, "targets", [getattr(statement, "target", None)])):
        return ()
    if isinstance(statement.value, ast.Tuple) and "= (" not in site.lines:
        return ()
    return (replace(site.at(statement.value), f"{nn}.{proper}({{layers}})", layers=statement.value),)


def _holder_of(owner: Value | None, layer: Module) -> tuple[str, Site] | None:
    """The attribute of `owner` that hides `layer` in a plain container, and the line that sets that attribute."""
    if not (isinstance(owner, Module) and owner.containers):
        return None
    for name, site in owner.containers.items():
        hidden = (leaf for leaf in leaves(owner.attributes.get(name, UNKNOWN)) if isinstance(leaf, Module))
        if any(leaf is layer or (leaf.type == EITHER and layer in leaf.tree()) for leaf in hidden):
            return (name, site) if layer not in owner.tree() else None
    return None
