"""DDP waits for a gradient for every parameter, and complains at the next step if one never came."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.source.syntax import enclosing, scope_of, text, where
from drygpu.findings import Finding
from drygpu.protocol import observations as seen


def unused_parameter(failure: Failure) -> Finding | None:
    if "Expected to have finished reduction in the prior iteration" not in failure.message:
        return None
    wraps = [record for record in failure.records_of(seen.DdpBuilt) if record.pid == failure.pid]
    listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", failure.message)
    indices = [int(index) for index in listed[1].split()] if listed else []
    names = wraps[0].event.parameters if len({tuple(each.event.parameters) for each in wraps}) == 1 else []
    names = [names[index] for index in indices if index < len(names)]
    wrap = located(wraps[-1].event.site, "DDP wraps the model here") if wraps else None
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    message = f"{shown or 'Some parameters'} got no gradient in the last step, so DDP never finished reducing it."
    fix = "Use every parameter in the loss, freeze those that are not, or pass find_unused_parameters=True to DDP."
    made, branch = _layer(failure, names[0]) if names else (None, None)
    if branch is not None:
        message += f" Its use depends on `{text(branch.test)}`."
    cause = where(branch or made) if branch or made else wrap  # type: ignore[arg-type]
    return failure.finding("unused-parameter", message, cause, fix, [where(made, "the layer") if made else None, wrap])


def _layer(failure: Failure, name: str) -> tuple[ast.AST | None, ast.If | ast.IfExp | None]:
    """Where the innermost of the user's attributes on a parameter's path is set, and the branch around its use."""
    for attribute in reversed(name.split(".")):
        nodes = [node for node in failure.sources.nodes(f"self.{attribute}") if isinstance(node, ast.Attribute)]
        nodes = [node for node in nodes if ast.unparse(node) == f"self.{attribute}"]
        made = next((node for node in nodes if isinstance(node.ctx, ast.Store)), None)
        if made is not None:
            uses = (node for node in nodes if scope_of(node) is not scope_of(made))
            branches = (above for use in uses for above in enclosing(use) if isinstance(above, ast.If | ast.IfExp))
            return made, next(branches, None)
    return None, None
