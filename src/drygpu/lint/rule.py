"""What a rule is, and how rules are found and told of events."""

from __future__ import annotations

import ast
import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from drygpu.findings import Finding, Location, Severity
from drygpu.lint.edits import Edit, Repair
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.source import Site, last_name

# Every example starts with these lines.
PRELUDE = """\
import os
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
"""
# What examples on several ranks go on with.
ON_RANKS = """
local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl")
rank, device = dist.get_rank(), torch.device("cuda", local_rank)
"""
_EXPECTING = ("raises", "assertRaises", "assertRaisesRegex", "suppress")


class Faulty(NamedTuple):
    """An example of the bug. `# <-` marks the cause's line, and `fixed` is a part of the text after `--fix`."""

    code: str
    fixed: str | None = None
    on_ranks: bool = False


class Clean(NamedTuple):
    """A near miss, on which no rule may report anything."""

    code: str
    on_ranks: bool = False


class Problem(NamedTuple):
    finding: Finding
    repair: Repair | None


class Rule:
    """One kind of finding. An instance lives for one walk.

    A method `on_<event>` hears that event of the interpreter. `on_call` hears the calls that `calls` names, where
    "numpy.*" stands for a whole package.
    """

    kind: ClassVar[str]
    severity: ClassVar[Severity] = "error"
    calls: ClassVar[tuple[str, ...]] = ()
    examples: ClassVar[tuple[Faulty | Clean, ...]]

    def __init__(self, it: Interpreter, sink: Callable[[Problem, Site], None]) -> None:
        self.it, self._sink = it, sink
        self.start()

    def start(self) -> None:
        """Set up what the rule remembers."""

    def report(
        self,
        cause: Site,
        message: str,
        fix: str,
        *,
        crash: Site | None = None,
        related: dict[str, Site | None] | None = None,
        edits: tuple[Edit, ...] = (),
        changes_keys: bool = False,
        severity: Severity | None = None,
    ) -> None:
        if crash and _failure_is_expected(crash):
            return
        notes = tuple(_locate(site, note) for note, site in (related or {}).items() if site)
        place = _locate(crash) if crash else None
        finding = Finding(self.kind, severity or self.severity, message, _locate(cause), place, notes, fix)
        self._sink(Problem(finding, Repair(edits, changes_keys) if edits else None), cause)


@functools.cache
def all_rules() -> list[type[Rule]]:
    """Each file in `rules/` holds one."""
    package = importlib.import_module("drygpu.lint.rules")
    files = [
        importlib.import_module(f"{package.__name__}.{file.name}") for file in pkgutil.iter_modules(package.__path__)
    ]
    names = {file.__name__ for file in files}
    return [rule for rule in Rule.__subclasses__() if rule.__module__ in names]


class Audience:
    """The rules that listen to one walk. Each is made when it first has something to hear."""

    def __init__(self, it: Interpreter, sink: Callable[[Problem, Site], None]) -> None:
        self._it, self._sink = it, sink
        self._rules: dict[type[Rule], Rule] = {}
        self._subscribers = _subscribers()

    def tell(self, event: str, subject: Any) -> None:
        for cls, hear in self._subscribers.get(event, ()):
            rule = self._rules.get(cls)
            if rule is None:
                if event == "finish":
                    continue
                rule = self._rules[cls] = cls(self._it, self._sink)
            hear(rule, subject)

    def tell_call(self, call: Call) -> None:
        for event in ("call " + call.name, f"call {call.name.partition('.')[0]}.*"):
            if event in self._subscribers:
                self.tell(event, call)


@functools.cache
def _subscribers() -> dict[str, list[tuple[type[Rule], Any]]]:
    found = defaultdict(list)
    for cls in all_rules():
        for name, hear in vars(cls).items():
            if name.startswith("on_"):
                for event in [f"call {call}" for call in cls.calls] if name == "on_call" else [name[3:]]:
                    found[event].append((cls, hear))
    return dict(found)


def _locate(site: Site, note: str | None = None) -> Location:
    return site.source.locate(site.node.lineno, note)


def _failure_is_expected(crash: Site) -> bool:
    """Whether the line is in a short `try` that recovers, or in a test's `pytest.raises`."""
    inner = crash.node
    for node in crash.ancestors():
        if isinstance(node, ast.Try) and inner in node.body and crash.node.lineno - node.lineno <= 3:
            short = (node.body[-1].end_lineno or 0) - node.lineno <= 3
            if short and any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
                return True
        if isinstance(node, ast.With) and any(last_name(item.context_expr) in _EXPECTING for item in node.items):
            return True
        inner = node
    return False
