"""`.to(device)` with an optional argument, where the function has already worked out the device to use instead."""

from __future__ import annotations

import ast
import re
from typing import Any

from drygpu.lint.flow.definitions import Function
from drygpu.lint.flow.events import Call, Mismatch
from drygpu.lint.questions import inside_device_call, is_guarded_by, moved_to_none
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name, targets_of


class MoveToNone(Rule):
    kind = "move-to-none"
    calls = (".to",)
    examples = (
        Faulty(
            """
            class Runner:
                def __init__(self, model, device=None):
                    self.device = device or torch.device("cuda")
                    self.model = model.to(device)  # <-

            Runner(nn.Linear(4, 2)).model(torch.ones(1, 4).cuda())
            """
        ),
        Faulty(
            """
            def load(model, device=None):
                if device is None:
                    target = torch.device("cuda", torch.cuda.current_device())
                else:
                    target = device
                return model.to(device=device), target  # <-
            """
        ),
        Clean(
            """
            def load(model, device=None):
                device = device or "cuda"
                return model.to(device)
            """
        ),
        Clean(
            """
            def load(model, device=None):
                target = device or "cuda"
                if device is not None:
                    model.to(device)
                return target
            """
        ),
    )

    def start(self) -> None:
        self._checked: set[tuple[SourceNode, str]] = set()

    def on_function(self, function: Function) -> None:
        if not function.site.mentions(r"\.to\("):
            return
        text = function.site.lines
        for name in set(re.findall(r"\.to\((?:device=)?(\w+)[,)]", text)):
            tested = re.search(
                rf"\b{name} (or|else|is|==|!=)\b|\bif (not )?{name}\b|(?<!to)(?<!device)\({name}\)", text
            )
            if tested and name in _optional(function.node.args):
                self._check(function.site, name)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        if move := moved_to_none(mismatch):
            message = f"{move.brief} is given None and moves nothing, so what it should move {mismatch.summary}."
            self.report(move, message, "Work out the device before the move.", crash=mismatch.site)

    def on_call(self, call: Call) -> None:
        """Check a move to an option such as `args.device`. A fallback for it nearby shows that it may be None."""
        node, function = call.node_of(0, "device"), self.it.frame.function
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            name, scope = f"{node.value.id}.{node.attr}", function.site if function else call.site.source.whole
            if scope.mentions(rf"{name} (or|is|else) "):
                self._check(scope, name)

    def _check(self, function: SourceNode, name: str) -> None:
        if (function, name) in self._checked:
            return
        self._checked.add((function, name))
        nodes: list[Any] = list(ast.walk(function.node))
        if any(isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == name for node in nodes):
            return
        resolved = next((node for node in nodes if _resolves(function.at(node), name)), None)
        if resolved is None:
            return
        target = function.at(targets_of(resolved)[0])
        for call in nodes:
            if not (isinstance(call, ast.Call) and last_name(call) == "to"):
                continue
            given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "device")]
            site = function.at(call)
            if given and ast.unparse(given[0]) == name and not is_guarded_by(site, rf"(?<![.\w]){name}\b"):
                self.report(
                    site,
                    f"{name} may be None, and then {site.brief} moves nothing. The device in use is {target.code}.",
                    f"Move to {target.code}.",
                    related={"the device is chosen here": target},
                    group=target,
                )


def _optional(signature: ast.arguments) -> set[str]:
    positional = signature.posonlyargs + signature.args
    pairs = [*zip(reversed(positional), reversed(signature.defaults), strict=False)]
    pairs += zip(signature.kwonlyargs, signature.kw_defaults, strict=True)  # type: ignore[arg-type]
    names = {parameter.arg for parameter, default in pairs if getattr(default, "value", 0) is None}
    annotated = (parameter for parameter in positional + signature.kwonlyargs if parameter.annotation)
    names |= {item.arg for item in annotated if re.search("None|Optional", ast.unparse(item.annotation or item))}
    return {name for name in names if "dtype" not in name}


def _resolves(site: SourceNode, name: str) -> bool:
    """Whether this assignment gives another variable the argument, or a fallback when it is None."""
    node = site.node
    if not isinstance(node, (ast.Assign, ast.AnnAssign)) or node.value is None:
        return False
    target, value = targets_of(node)[0], inside_device_call(node.value)
    if not (isinstance(target, (ast.Name, ast.Attribute)) and re.search("dev|gpu|target", last_name(target))):
        return False
    asks = rf"(not )?{name}( (is|is not|==|!=) None)?"
    if isinstance(value, ast.BoolOp):
        return isinstance(value.op, ast.Or) and ast.unparse(value.values[0]) == name
    if isinstance(value, ast.IfExp):
        gives_none = any(getattr(side, "value", 0) is None for side in (value.body, value.orelse))
        return bool(re.fullmatch(asks, ast.unparse(value.test))) and not gives_none
    if isinstance(value, ast.Call) and re.search("(resolve|pick|choose|select|default|get)_?device", last_name(value)):
        return name in map(ast.unparse, value.args)
    is_fallback = name not in ast.unparse(value) and getattr(value, "value", 0) is not None
    return is_fallback and any(re.fullmatch(asks, test) for test in site.tests()[:1])
