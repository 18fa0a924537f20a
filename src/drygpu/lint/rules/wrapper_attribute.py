"""The model's own attributes and methods are not on the wrapper around it."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import RANK_WORDS
from drygpu.lint.flow.events import Assignment, Lookup
from drygpu.lint.flow.modules import DP, PLAIN_WRAPPERS
from drygpu.lint.flow.names import member
from drygpu.lint.flow.placed import Module
from drygpu.lint.questions import handles_both_cases
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_WRAPPER_ATTRIBUTES = frozenset(
    """add_module apply buffers children compile device_ids device dim eval extra_repr find_unused_parameters forward
    get_buffer get_parameter get_submodule join module modules named_buffers named_children named_modules no_sync
    output_device process_group require_backward_grad_sync require_forward_param_sync src_device_obj training
    broadcast_buffers static_graph gather scatter replicate parallel_apply logger reducer device_type""".split()
)
_NO_SETTING = rf"__main__|{RANK_WORDS}|%|best|is_available|device_count"


class WrapperAttribute(Rule):
    kind = "wrapper-attribute"
    examples = (
        Faulty(
            """
            model = nn.Linear(4, 2).cuda()
            if torch.cuda.device_count() > 1:
                model = nn.DataParallel(model)
            print(model.out_features)  # <-
            """
        ),
        Faulty(
            """
            model = DDP(nn.Linear(4, 2).to(device))
            model.weight.norm()  # <-
            """,
            on_ranks=True,
        ),
        Clean(
            """
            def describe(net, parallel):
                model = nn.DataParallel(net) if parallel else net
                model.train()
                if parallel:
                    return model.module.config
                return model.config
            """
        ),
    )

    def on_assignment(self, event: Assignment) -> None:
        site, wrapper, name, value, _ = event
        inner = wrapper.inner if wrapper.type in PLAIN_WRAPPERS else None
        replaces = inner is not None and (inner.opaque or name in inner.attributes) and name not in ("", "module")
        if replaces and isinstance(value, Module) and not handles_both_cases(site):
            self.report(
                site,
                f"{site.brief} is set on the {wrapper.name}, so the model inside goes on using its old {name}.",
                "Replace the layer before wrapping the model.",
                related={"the model is wrapped here": wrapper.site},
                severity="warning",
                group=wrapper.site,
            )

    def on_missing_attribute(self, lookup: Lookup) -> None:
        site, wrapper, name = lookup
        forwards = wrapper.cls is not None and member(self.it, wrapper.cls, "__getattr__") is not None
        if wrapper.type not in PLAIN_WRAPPERS or forwards or name.startswith(("_", "register_")):
            return
        if (name in _WRAPPER_ATTRIBUTES and (name, wrapper.type) != ("device", DP)) or handles_both_cases(site):
            return
        wrapped_if, used_if = _setting_tests(wrapper.site), _setting_tests(site, *self.it.callers())
        if self.it.loops and not any(map(_compares_counter, wrapped_if)):
            used_if = [test for test in used_if if not _compares_counter(test)]
        if wrapped_if and used_if:
            return  # each depends on a setting, and the two settings may exclude each other
        subject = site.node.value
        self.report(
            site,
            f"{wrapper.name} has no attribute {name!r}: that belongs to the model inside it.",
            f"Use {site.at(subject).brief}.module.{name}, or drygpu.unwrap(model) if it is not always wrapped.",
            crash=site,
            related={"the model is wrapped here": wrapper.site},
            group=wrapper.site,
        )


def _setting_tests(*sites: SourceNode) -> list[SourceNode]:
    """The tests around the nodes that may ask about a setting, as opposed to the rank, the machine or the progress."""
    tests = (site.at(choice.node.test) for site in sites for choice in site.conditions())
    return [test for test in tests if not re.search(_NO_SETTING, test.code)]


def _compares_counter(test: SourceNode) -> bool:
    """Whether a test only waits for a number that the file counts up, as `step >= args.warmup` does."""
    node = test.node
    if isinstance(node, ast.BoolOp):
        combine = all if isinstance(node.op, ast.And) else any
        return combine(_compares_counter(test.at(part)) for part in node.values)
    sides = (node.left, *node.comparators) if isinstance(node, ast.Compare) else ()
    return any(ast.unparse(side) in test.source.whole.cached(_counters) for side in sides)


def _counters(file: SourceNode) -> set[str]:
    loops = re.findall(r"\bfor \(?(\w+).* in .*(?:range|enumerate|count)\(", file.lines)
    return {*loops, *re.findall(r"(?m)^[ \t]*([\w.]+) *\+=", file.lines)}
