"""What a name says about a value that is otherwise not known, such as `args.local_rank`."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import FIRST_RANK_FLAGS, RANK_NAMES
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.values import UNKNOWN, Rank, Unknown, Value, unknown
from drygpu.lint.source import SourceNode

_ADAPTER = "(?i:lora|adapter|peft)"
_TAKES_SIZES = rf"Linear|Conv\dd|Embedding|zeros|ones|empty|randn?|\w*{_ADAPTER}\w*"
_POSITIVE = r"""\brank(?:["']:|(?:: *int)? *=) *[1-9]"""  # a process's rank would default to 0 or -1
_OPTION = rf"""["']--rank["']|dest=["']rank["']|{_POSITIVE}"""
_PICKS_PROCESS = (
    r"""\brank["'\]]* *([=!]=|%|(not )?in\b)|not [\w.]*rank\b|(\.to|cuda|device|device_ids)\W+[\w.]*rank\b"""
)


def by_name(it: Interpreter, name: str, site: SourceNode) -> Value:
    if name == "rank":
        return _plain_rank(it, site)
    if name in RANK_NAMES:
        return Rank(RANK_NAMES[name], site)
    return unknown("rank") if FIRST_RANK_FLAGS.fullmatch(name) else UNKNOWN


def _plain_rank(it: Interpreter, site: SourceNode) -> Value:
    """`rank` may be a process's number, or the rank of a matrix, as in LoRA. The code around it has to show which."""
    is_parameter = isinstance(site.node, ast.arg)
    spelling = "rank" if is_parameter else site.code
    is_own = spelling.startswith("self.")
    cls = site.enclosing(ast.ClassDef)
    scope = site.function() if is_parameter else site.at(cls) if cls and is_own else site.source.whole
    rank = r"(?<![\w.])" + re.escape(spelling).replace("'", "[\"']") + r"(?!\w)"
    as_size = rf"(?:{_TAKES_SIZES})\(\(?(?:[^()\n]|\(\w*\))*?(?<!device=){rank} *[,)]|/ *{rank}|\br={rank}"
    is_size = re.search(_ADAPTER, spelling + (cls.name if cls and is_own else "")) or scope.mentions(as_size)
    if is_size or (is_parameter and scope.mentions(_POSITIVE)):
        return Unknown()  # not UNKNOWN, which would be judged by its name again in the next function
    rank = r"\w+\.rank" if is_own else rank
    of_process = rf"init_process_group\((?:[^()]|\([^()]*\))*\brank={rank}|{rank} *=[^=\n]*(?:get_rank|RANK|PROCID)"
    sources = [] if is_parameter else it.project.sources
    if scope.mentions(of_process) or any(source.mentions(of_process) for source in sources):
        return Rank(None, site)
    if any(source.mentions(_OPTION) for source in sources):
        return Unknown()
    return Rank(None, site) if scope.mentions(_PICKS_PROCESS) else UNKNOWN
