"""`tensor.to(device)` as a statement. A module moves in place, but a tensor only returns a copy."""

from __future__ import annotations

import ast
import re
from typing import Any

from drygpu.lint.flow.placed import SURE, Tensor
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name

Position = tuple[int, int]  # line and column
_START = (0, 0)


class DiscardedMove(Rule):
    kind = "discarded-move"
    examples = (
        Faulty(
            """
            model, x = nn.Linear(4, 2), torch.ones(3, 4)
            model.cuda()
            x.cuda()  # <-
            model(x)
            """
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

    def on_discarded(self, tensor: Tensor, site: SourceNode) -> None:
        subject = site.at(site.node.func.value)
        function = site.function()
        last_use, last_tensor_use = function.cached(_last_uses, type(subject.node)).get(subject.code, (_START, _START))
        if tensor.evidence < SURE and last_tensor_use <= _position(subject.node):
            return
        is_unused = isinstance(subject.node, ast.Name) and last_use <= _position(subject.node) and not self.it.loops
        if not (is_unused or isinstance(subject.node, ast.Call)):  # those are for a warm-up, a timing or a test
            self.report(
                site,
                f"The result of {site.brief} is thrown away, and {subject.brief} stays where it was.",
                f"Keep the result: {subject.brief} = {site.brief}.",
                group=function if self.it.frame.function else None,
            )


def _position(node: Any) -> Position:
    return node.lineno, node.col_offset


def _last_uses(function: SourceNode, kind: type) -> dict[str, tuple[Position, Position]]:
    """For each expression of one kind: where it last appears, and where it is last used as only a tensor can be."""
    found: dict[str, tuple[Position, Position]] = {}
    for parent in ast.walk(function.node):
        for node in ast.iter_child_nodes(parent):
            if type(node) is kind:
                code, here = ast.unparse(node), _position(node)
                use, tensor_use = found.get(code, (_START, _START))
                found[code] = max(use, here), max(tensor_use, here) if _is_tensor_use(node, parent) else tensor_use
    return found


def _is_tensor_use(node: ast.AST, parent: ast.AST) -> bool:
    if isinstance(parent, ast.Attribute):
        return parent.attr in ("shape", "size", "view", "unsqueeze", "squeeze", "reshape", "permute", "long", "numpy")
    if isinstance(parent, ast.Call) and node in parent.args[1:2]:
        return bool(re.search("criterion|cross_entropy|_loss$|^loss_f", last_name(parent)))  # the labels
    return isinstance(parent, ast.BinOp)
