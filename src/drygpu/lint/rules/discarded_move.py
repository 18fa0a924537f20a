"""`tensor.to(device)` as a statement. A module moves in place, but a tensor only returns a copy."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from drygpu.lint.edits import replace
from drygpu.lint.flow.names import is_global
from drygpu.lint.flow.values import SURE, Tensor
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site, last_name


class DiscardedMove(Rule):
    kind = "discarded-move"
    examples = (
        Faulty(
            """
            model, x = nn.Linear(4, 2), torch.ones(3, 4)
            model.cuda()
            x.cuda()  # <-
            model(x)
            """,
            fixed="x = x.cuda()",
        ),
        Faulty(
            """
            def step(model, images, device):
                images.to(device)  # <-
                return model(images), images.size(0)
            """
        ),
        Clean(
            """
            def step(model, loader, device):
                model.to(device)
                for graph in loader:
                    graph.to(device)  # batches of some libraries move in place
                    model(graph)
            """
        ),
    )

    def on_discarded(self, event: tuple[Tensor, Site]) -> None:
        tensor, site = event
        subject = site.at(site.node.func.value)
        later = _later_uses(subject)
        if tensor.evidence < SURE and not any(_is_tensor_use(use, subject) for use in later):
            return
        if isinstance(subject.node, ast.Call) or (
            isinstance(subject.node, ast.Name) and not later and not self.it.loops
        ):
            return  # only for its effect: a warm-up, a timing or a test
        reassignable = isinstance(subject.node, (ast.Name, ast.Attribute)) and bool(later) and not tensor.role
        if isinstance(subject.node, ast.Name) and self.it.frame.function and is_global(self.it, subject.node.id):
            reassignable = False  # assigning would make it a local variable
        if isinstance(subject.node, ast.Attribute) and "Parameter" in site.source.text:
            reassignable = False  # a module refuses a plain tensor in a parameter's place
        statement = site.statement()
        edit = replace(statement, "{name} = {move}", name=subject.node, move=site.node)
        self.report(
            site,
            f"The result of {site.brief} is thrown away, and {subject.brief} stays where it was.",
            f"Keep the result: {subject.brief} = {site.brief}.",
            edits=(edit,) if reassignable and statement.node.value is site.node else (),
        )


def _later_uses(subject: Site) -> list[Site]:
    scope = subject.enclosing(ast.FunctionDef, ast.AsyncFunctionDef) or subject.source.tree
    after, code = (subject.node.end_lineno, subject.node.end_col_offset), subject.code
    same_type: Iterator[Any] = (node for node in ast.walk(scope) if type(node) is type(subject.node))
    return [
        subject.at(node) for node in same_type if (node.lineno, node.col_offset) > after and ast.unparse(node) == code
    ]


def _is_tensor_use(use: Site, subject: Site) -> bool:
    parent = use.ancestors()[0]
    if isinstance(parent, ast.Attribute):
        return parent.attr in ("shape", "size", "view", "unsqueeze", "squeeze", "reshape", "permute", "long", "numpy")
    if isinstance(parent, ast.Call) and use.node in parent.args[1:2]:
        return bool(re.search("criterion|cross_entropy|_loss$|^loss_f", last_name(parent)))  # the labels
    return isinstance(parent, ast.BinOp)
