"""What a name says about a value that is otherwise not known, such as `args.local_rank`."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import FIRST_RANK_FLAGS, RANK_NAMES
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.values import UNKNOWN, Rank, Unknown, Value, unknown
from drygpu.lint.source import Site

_ADAPTER = "(?i:lora|adapter|peft)"
_POSITIVE_RANK = r"""\brank(?:["']:|(?:: *int)? *=) *[1-9]"""  # a default or a setting; a process's would be 0 or -1


def by_name(it: Interpreter, name: str, site: Site) -> Value:
    if name == "rank" and _is_matrix_rank(it, site):
        return Unknown()  # not UNKNOWN, to which the convention would be applied again in the next function
    if name in RANK_NAMES:
        return Rank(RANK_NAMES[name], site)
    if FIRST_RANK_FLAGS.fullmatch(name):
        return unknown("rank")
    return UNKNOWN


def _is_matrix_rank(it: Interpreter, site: Site) -> bool:
    """Whether `rank` is a size here, as in LoRA, and so the same in every process."""
    spelling = site.node.arg if isinstance(site.node, ast.arg) else site.code
    rank = rf"(?<![\w.]){re.escape(spelling)}(?!\w)"
    takes_sizes = rf"Linear|Conv\dd|Embedding|zeros|ones|empty|randn?|\w*{_ADAPTER}\w*"
    as_size = rf"\b(?:{takes_sizes})\(\(?(?:[^()\n]|\(\w*\))*?(?<!device=){rank} *[,)]|/ *{rank}|\br={rank}"
    if isinstance(site.node, ast.arg):
        return site.function().mentions(f"{as_size}|{_POSITIVE_RANK}")
    is_own = spelling.startswith("self.")
    if re.search(_ADAPTER, spelling) or site.at(
        site.enclosing(ast.ClassDef if is_own else ast.Module, ast.Module)
    ).mentions(as_size):
        return True
    # An option that is called "rank" is a process's only if it is set from one, or joins the group.
    rank = r"\w+\.rank" if is_own else rank
    of_process = rf"init_process_group\((?:[^()]|\([^()]*\))*\brank={rank}|{rank} *=[^=\n]*(?:get_rank|RANK|PROCID)"
    is_option = any(source.mentions(f"""["']--rank["']|{_POSITIVE_RANK}""") for source in it.project.sources)
    return is_option and not any(source.mentions(of_process) for source in it.project.sources)
