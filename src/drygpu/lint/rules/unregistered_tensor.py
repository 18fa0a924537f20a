"""A tensor in a plain attribute of a module, which stays behind when the module moves."""

from __future__ import annotations

import ast
import re

from drygpu.lint.edits import Edit, replace
from drygpu.lint.flow.events import Mismatch
from drygpu.lint.flow.values import Tensor
from drygpu.lint.hints import stray_origin
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site


class UnregisteredTensor(Rule):
    kind = "unregistered-tensor"
    examples = (
        Faulty(
            """
            class Normalise(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.mean = torch.tensor([0.4, 0.5, 0.6]).view(1, 3)  # <-

                def forward(self, x):
                    return x - self.mean

            Normalise().cuda()(torch.ones(2, 3, device="cuda"))
            """,
            fixed='self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3), persistent=False)',
        ),
        Faulty(
            """
            class Mixture(nn.Module):
                def __init__(self, count):
                    super().__init__()
                    self.weights = [nn.Parameter(torch.ones(4)) for _ in range(count)]  # <-

                def forward(self, x):
                    return sum(x * weight for weight in self.weights)
            """
        ),
        Clean(
            """
            class Careful(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.scale = torch.tensor(2.0)
                    self.order = torch.randperm(4)
                    self.shift = torch.ones(4)

                def forward(self, x):
                    return x[:, self.order] * self.scale + self.shift.to(x.device)
            """
        ),
        Clean(
            """
            class Followed(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.shift = torch.ones(4)

                def _apply(self, fn):
                    self.shift = fn(self.shift)
                    return super()._apply(fn)

                def forward(self, x):
                    return x + self.shift
            """
        ),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = stray_origin(mismatch)
        if not (origin and origin.holder):
            return
        module, name, site = origin.holder
        held = module.attributes.get(name)
        if isinstance(held, Tensor):
            fix = f'Use self.register_buffer("{name}", ...), with persistent=False to keep it out of checkpoints.'
        else:
            fix = "Hold parameters in nn.ParameterList or nn.ParameterDict, and register other tensors as buffers."
        self.report(
            site,
            f"self.{name} {mismatch.summary}. It is neither a parameter nor a buffer, so .to() misses it.",
            fix,
            crash=mismatch.site,
            related={"the module is moved here": None if self.it.alone else module.noted("moved")},
            edits=_as_buffer(site, name) if isinstance(held, Tensor) else (),
        )


def _as_buffer(site: Site, name: str) -> tuple[Edit, ...]:
    statement, function = site.statement(), site.enclosing(ast.FunctionDef)
    alone = getattr(statement.node, "targets", [getattr(statement.node, "target", None)]) == [site.node]
    if not (alone and function and function.name == "__init__") or isinstance(statement.node, ast.AugAssign):
        return ()
    set_once = len(re.findall(rf"\.{name}\b[^=\n]{{0,30}}?(?<![=!<>])=(?!=)", site.at(function).lines)) == 1
    if not set_once or re.search("requires_grad|Parameter|Variable", statement.lines):
        return ()
    code = f'{{owner}}.register_buffer("{name}", {{value}}, persistent=False)'
    return (replace(statement, code, owner=site.node.value, value=statement.node.value),)
