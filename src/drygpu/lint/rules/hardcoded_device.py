"""A module that names a device of its own in `forward`, and so breaks when it runs on any other."""

from __future__ import annotations

import ast

from drygpu.findings import Severity
from drygpu.idioms import DEVICE_WORDS
from drygpu.lint.flow.events import Placement
from drygpu.lint.flow.names import look_up
from drygpu.lint.flow.placed import HOME, REPLICA, Module
from drygpu.lint.flow.values import Unknown
from drygpu.lint.questions import inside_device_call, is_guarded_by
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class HardcodedDevice(Rule):
    kind = "hardcoded-device"
    examples = (
        Faulty(
            """
            device = torch.device("cuda:0")

            class Noisy(nn.Module):
                def forward(self, x):
                    return x + torch.randn(x.shape).to(device)  # <-

            nn.DataParallel(Noisy())(torch.ones(4, 2).to(device))
            """
        ),
        Faulty(
            """
            class Noisy(nn.Module):
                def forward(self, x):
                    return x + torch.randn(x.shape).cuda()  # <-

            Noisy().to("cuda:1")(torch.ones(4, 2, device="cuda:1"))
            """
        ),
        Faulty(
            """
            class Library(nn.Module):
                def forward(self, x):
                    return x + torch.ones(x.size(1), device="cuda")  # <-
            """
        ),
        Clean(
            """
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

            class OneDevice(nn.Module):
                def forward(self, x):
                    return x + torch.ones(2, device=device)

            OneDevice().to(device)(torch.ones(2, device=device))
            """
        ),
        Clean(
            """
            class Split(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.low, self.high = nn.Linear(4, 4).to("cuda:0"), nn.Linear(4, 4).to("cuda:1")

                def forward(self, x):
                    return self.high(self.low(x.to("cuda:0")).to("cuda:1"))
            """
        ),
        Clean(
            """
            class Asks(nn.Module):
                def forward(self, x):
                    noise = torch.randn(x.shape)
                    return x + (noise.cuda() if x.is_cuda else noise)
            """
        ),
    )

    def on_placement(self, placement: Placement) -> None:
        it = self.it
        module = it.calling[-1] if it.calling else None
        if module is None or isinstance(placement.subject, Module) or placement.device in (REPLICA, HOME):
            return
        source = self._source(placement)
        if source is None or (it.replicating is None and _is_split(module)):
            return
        severity: Severity
        if it.replicating:
            why, severity = "but DataParallel runs each replica on a GPU of its own", "error"
        elif module.device and module.on_gpu and module.device.differs_from(placement.device):
            why, severity = f"but the module is on {module.device}", "error"
        elif source == "literal" and it.world.cpu_fallback and not it.alone:
            why, severity = "but the rest of the program falls back to the CPU where there is no GPU", "warning"
        elif placement.bare and placement.site.source.mentions(r"(set|current)_device\("):
            return  # the program looks after the current device
        elif it.alone and source != "attribute" and not _moved_there_too(placement):
            why, severity = "wherever the module and its input are", "warning"
        else:
            return
        if severity == "warning" and is_guarded_by(placement.site, DEVICE_WORDS):
            return
        self.report(
            placement.site,
            f"{placement.site.brief} always uses {'the current GPU' if placement.bare else placement.device}, {why}.",
            "Take the device from an input or a weight, as in x.device. Move an input before the model is called.",
            group=f"{source} {why}",
            severity=severity,
        )

    def _source(self, placement: Placement) -> str | None:
        """Where the device is taken from, unless that follows the input or the weights."""
        node = placement.written and inside_device_call(placement.written)
        if node is None or isinstance(node, ast.Constant):
            return None if isinstance(placement.subject, Unknown) else "literal"
        root = node
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        if not isinstance(root, ast.Name):
            return None
        if self.it.frame.scope.defining(root.id).parent is None:
            return "global"
        owner = look_up(self.it, root.id)
        is_stored = (
            isinstance(node, ast.Attribute) and node.value is root and node.attr in getattr(owner, "attributes", ())
        )
        return "attribute" if is_stored and isinstance(owner, Module) else None


def _is_split(module: Module) -> bool:
    """Whether its layers were put on devices one by one, as in model parallelism."""
    return any(part.noted("moved") not in (None, module.noted("moved")) for part in module.tree())


def _moved_there_too(placement: Placement) -> bool:
    """Whether this is a one-device script, which puts its model on the same device that `forward` names."""
    site = placement.site
    move = f".to({ast.unparse(placement.written)})" if placement.written else ".cuda()"
    inside = site.at(site.enclosing(ast.ClassDef) or site.node)
    is_also_outside = site.source.whole.cached(_count, move) > inside.cached(_count, move)
    return is_also_outside and not site.source.mentions("DataParallel")


def _count(site: SourceNode, text: str) -> int:
    return site.lines.count(text)
