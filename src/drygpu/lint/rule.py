"""What a rule is, and how rules are found and told of events."""

from __future__ import annotations

import ast
import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from drygpu.findings import Finding, Severity
from drygpu.lint import rules
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.repairs import Repair
from drygpu.lint.source import SourceNode, last_name
from drygpu.protocol.site import Site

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
# An example with `on_ranks` continues with these.
ON_RANKS = """
local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl")
rank, device = dist.get_rank(), torch.device("cuda", local_rank)
"""
_SHORT_TRY = 3  # statements; a longer `try` is taken to be a general safeguard that does not expect this failure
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
    place: Site  # of the cause
    repair: Repair | None
    group: Site | str | None  # problems of one kind that share it are shown as one finding

    @property
    def path(self) -> Path:
        return Path(self.place.file)


Found = dict[Site, dict[str, Problem]]  # by cause, then by kind


class Rule:
    """One kind of finding. An instance lives for one walk.

    A method `on_<event>` hears that event of the interpreter. `on_call` hears the calls that `calls` names, where
    "numpy.*" stands for a whole package.
    """

    kind: ClassVar[str]
    severity: ClassVar[Severity] = "error"
    calls: ClassVar[tuple[str, ...]] = ()
    examples: ClassVar[tuple[Faulty | Clean, ...]]

    def __init__(self, it: Interpreter, found: Found) -> None:
        self.it, self._found = it, found
        self.start()

    def start(self) -> None:
        """Set up what the rule remembers."""

    def report(
        self,
        cause: SourceNode,
        message: str,
        fix: str,
        *,
        crash: SourceNode | None = None,
        related: dict[str, SourceNode | None] | None = None,
        severity: Severity | None = None,
        group: SourceNode | str | None = None,
        explains: Iterable[SourceNode | None] = (),
        repair: Repair | None = None,
    ) -> None:
        """Give a finding, unless its lines exclude each other or it follows from an earlier one.

        `group` is what the places of one bug or idiom have in common. Whatever is found at the places in `explains`
        follows from this finding, and is dropped.
        """
        place, notes = cause.whole_line, {note: site for note, site in (related or {}).items() if site}
        severity, blamed = severity or self.severity, self.it.project.blamed
        if self.kind in self._found.get(place, ()) or (crash and _failure_is_expected(crash)):
            return
        if severity == "error" == blamed.get(cause):
            return
        if not self.it.can_follow(cause, crash, *notes.values()):
            return
        others = tuple(site.location(note) for note, site in notes.items())
        for site in filter(None, explains):
            self._found.pop(site.whole_line, None)
            blamed[site] = "error"
        blamed[cause] = severity
        self._found.setdefault(place, {})[self.kind] = Problem(
            Finding(self.kind, severity, message, cause.location(), crash.location() if crash else None, others, fix),
            place,
            # A handler may be waiting for the failure, and then a repair would change what the program does.
            None if any(site.enclosing(ast.Try) for site in (cause, *self.it.callers())) else repair,
            group.whole_line if isinstance(group, SourceNode) else group,
        )


@functools.cache
def all_rules() -> list[type[Rule]]:
    """Each file in `rules/` holds one."""
    names = [file.name for file in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")]
    for name in names:
        importlib.import_module(name)
    return [rule for rule in Rule.__subclasses__() if rule.__module__ in names]


def announcer(it: Interpreter, found: Found) -> Callable[..., None]:
    """The function through which one walk tells the rules. Each rule is made when it first has something to hear."""
    made: dict[type[Rule], Rule] = {}
    subscribers = _subscribers()

    def tell(event: str, *details: object) -> None:
        for cls, hear in subscribers.get(event, ()):
            if cls not in made and event != "finish":
                made[cls] = cls(it, found)
            if cls in made:
                hear(made[cls], *details)

    return tell


@functools.cache
def _subscribers() -> dict[str, list[tuple[type[Rule], Any]]]:
    found = defaultdict(list)
    for cls in all_rules():
        for name, hear in vars(cls).items():
            if name.startswith("on_"):
                for event in [f"call {call}" for call in cls.calls] if name == "on_call" else [name[3:]]:
                    found[event].append((cls, hear))
    return dict(found)


def _failure_is_expected(crash: SourceNode) -> bool:
    """Whether the line is in a short `try` that recovers, or in a test's `pytest.raises`."""
    inner = crash.node
    for node in crash.ancestors():
        is_short = isinstance(node, ast.Try) and len(node.body) <= _SHORT_TRY and inner in node.body
        recovers = is_short and any(type(handler.body[-1]) is not ast.Raise for handler in node.handlers)
        if recovers and not hasattr(inner, "body"):
            return True
        if isinstance(node, ast.With) and any(last_name(item.context_expr) in _EXPECTING for item in node.items):
            return True
        inner = node
    return False
