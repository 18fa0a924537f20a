"""An unwrap that tests for one class of wrapper, and lets the others through."""

from __future__ import annotations

import ast
import re

from drygpu.findings import Severity
from drygpu.lint.flow.definitions import External
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import PLAIN_WRAPPERS
from drygpu.lint.flow.names import COMPILED
from drygpu.lint.flow.placed import Module
from drygpu.lint.flow.values import UNKNOWN, leaves
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class IncompleteUnwrap(Rule):
    kind = "incomplete-unwrap"
    calls = ("isinstance",)
    examples = (
        Faulty(
            """
            def core_of(model):
                return model.module if isinstance(model, nn.DataParallel) else model  # <-

            torch.save(core_of(DDP(nn.Linear(4, 2).to(device))), "model.pt")
            """,
            on_ranks=True,
        ),
        Faulty(
            """
            def core_of(model):
                if isinstance(model, DDP):  # <-
                    return model.module
                return model
            """
        ),
        Clean(
            """
            def core_of(model):
                return model.module if isinstance(model, nn.DataParallel) else model

            core_of(nn.DataParallel(nn.Linear(4, 2).cuda())).out_features
            """
        ),
        Clean(
            """
            def core_of(model):
                if isinstance(model, DDP):
                    return model.module
                return model.module if isinstance(model, nn.DataParallel) else model
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        model = call.get(0)
        known = [option.name for option in leaves(call.get(1) or UNKNOWN) if isinstance(option, External)]
        if not known or not set(known) <= set(PLAIN_WRAPPERS) or len(known) != len(list(leaves(call.args[-1]))):
            return
        site, choice = call.site, next(iter(call.site.conditions()), None)
        subject = site.at(site.node.args[0]).code
        if choice is None or site.node is not choice.node.test or f"{subject}.module" not in choice.code:
            return
        function = site.enclosing(ast.FunctionDef)
        around = site.at(function).code if function else choice.code
        if len(re.findall(rf"(isinstance|hasattr|getattr|type)\({re.escape(subject)}\b", around)) > 1:
            return
        if isinstance(model, Module) and not model.opaque:
            self.it.project.exercised.add(site.whole_line)
            missed = [each for each in (model, *model.rivals) if _is_wrapper(each) and each.type not in known]
            if missed:
                wrapper = COMPILED if missed[0].type == COMPILED else missed[0].name
                message = f"{site.brief} does not recognise {wrapper}, so the model stays wrapped."
                self._report(site, message, missed[0].site, "error")
        elif (
            len(known) == 1
            and function
            and _only_unwraps(function)
            and site.whole_line not in self.it.project.exercised
            and not site.source.mentions(rf"({known[0].rpartition('.')[2]}|DDP)\(")
        ):
            self._report(site, f"{site.brief} knows one class of wrapper, and leaves any other on.", None, "warning")

    def _report(self, site: SourceNode, message: str, wrapped: SourceNode | None, severity: Severity) -> None:
        fix = "Use drygpu.unwrap(model), or test for every wrapper that the project uses."
        self.report(site, message, fix, related={"the model is wrapped here": wrapped}, severity=severity)


def _is_wrapper(module: Module) -> bool:
    """A model that merely has a child named `module` is not one."""
    if module.cls is None:
        return module.inner is not None or module.type == COMPILED
    holds_only_that = module.children() == [module.inner] and not module.has_own_weights()
    return holds_only_that and bool(re.search("Parallel|Wrap|DDP|Distributed", module.name))


def _only_unwraps(function: ast.FunctionDef) -> bool:
    results = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    calls = sum(isinstance(node, ast.Call) for node in ast.walk(function))
    return bool(results) and calls == 1
