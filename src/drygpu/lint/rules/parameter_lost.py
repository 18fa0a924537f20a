"""`nn.Parameter(...).to(device)` gives a plain tensor, which the module does not register and nothing trains."""

from __future__ import annotations

import ast
import re

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.objects import Optimizer
from drygpu.lint.flow.placed import Tensor, tensors_in
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import last_name


class ParameterLost(Rule):
    kind = "parameter-lost"
    severity = "warning"
    calls = (".to", ".cuda")
    examples = (
        Faulty(
            """
            class Gate(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.gate = nn.Parameter(torch.zeros(4)).cuda()  # <-

            torch.optim.SGD(Gate().parameters())
            """
        ),
        Clean(
            """
            class Gate(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.gate = nn.Parameter(torch.zeros(4).cuda())
                    self.fixed = nn.Parameter(torch.ones(4), requires_grad=False)

                def forward(self, x):
                    return x * self.gate.to(x.device)
            """
        ),
    )

    def on_optimizer(self, optimizer: Optimizer) -> None:
        for tensor in tensors_in(*optimizer.call.values):
            if moved := tensor.marked("copy of a leaf"):
                self.report(
                    moved,
                    f"{moved.brief} is a copy of the tensor that requires gradients, and an optimizer refuses it.",
                    "Move the tensor first, then call .requires_grad_().",
                    crash=optimizer.site,
                    severity="error",
                )

    def on_call(self, call: Call) -> None:
        made, moved = call.receiver, call.result
        if not (isinstance(made, Tensor) and made.role == "parameter" and made.site and isinstance(moved, Tensor)):
            return
        creation = made.site.node
        if last_name(creation) != "Parameter" or made.device == moved.device or not moved.on_gpu:
            return
        parent = call.site.ancestors()[0]
        is_kept = isinstance(parent, (ast.Assign, ast.AnnAssign))
        direct = call.subject.node is creation
        kept_in_init = is_kept and getattr(call.site.enclosing(ast.FunctionDef), "name", "") == "__init__"
        if kept_in_init and not direct:  # unless the parameter itself is kept too
            is_same_place = call.subject.code in map(ast.unparse, getattr(parent, "targets", ()))
            is_also_stored = call.site.function().mentions(rf"(?m)= {re.escape(call.subject.code)} *$")
            kept_in_init = is_same_place or (isinstance(call.subject.node, ast.Name) and not is_also_stored)
        if not (direct or kept_in_init) or re.search(r"requires_grad=False|, False\)$", made.site.code):
            return
        self.report(
            call.site,
            f"{call.site.brief} is a copy and no longer a parameter, so it is neither trained nor saved.",
            "Move the data before wrapping it in nn.Parameter, or leave the move to the module's .to(). "
            "Checkpoints then have one more key.",
            group=call.site.function(),
        )
