"""`drygpu explain`: the catalogue of findings, one page at a time or as the whole of docs/findings.md."""

from __future__ import annotations

import argparse
import difflib
import re
import sys

from drygpu import findings
from drygpu.protocol.status import CANNOT_WORK

_INTRODUCTION = """\
# Findings

<!-- Generated from src/drygpu/kinds/ by `drygpu explain --all > docs/findings.md`. Edit those pages. -->

`drygpu explain KIND` prints any one of these. An example that starts with `# launch: torchrun` runs as
`drygpu run torchrun --nproc-per-node 2 example.py`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("kind", nargs="?", metavar="KIND", help="the name in a finding's brackets; omit it for a list")
    which.add_argument("--all", action="store_true", help="print every kind as one Markdown page")


def main(options: argparse.Namespace) -> int:
    kinds = findings.kinds()
    if options.all:
        print(manual(), end="")
    elif options.kind is None:
        width = max(map(len, kinds))
        print("\n".join(f"{kind:<{width}}  {_title(kind)}" for kind in kinds))
    elif options.kind in kinds:
        print(findings.explanation(options.kind), end="")
    else:
        close = difflib.get_close_matches(options.kind, kinds, n=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`drygpu explain` lists them."
        print(f"drygpu explain: {options.kind!r} is not a kind of finding. {hint}", file=sys.stderr)
        return CANNOT_WORK
    return 0


def manual() -> str:
    kinds = findings.kinds()
    rows = "".join(f"| [{kind}](#{kind}) | {_title(kind)} |\n" for kind in kinds)
    return "\n".join([_INTRODUCTION, f"| Kind | What it is |\n| --- | --- |\n{rows}", *map(_section, kinds)])


def _title(kind: str) -> str:
    return findings.explanation(kind).partition("\n")[0].removeprefix("# ")


def _section(kind: str) -> str:
    """A kind's page one level down. Lines in code blocks that start with # are comments, not headings."""
    parts = findings.explanation(kind).partition("\n")[2].split("```")
    parts[::2] = [re.sub(r"^#", "##", prose, flags=re.MULTILINE) for prose in parts[::2]]
    return f"## {kind}\n\n**{_title(kind)}**\n{'```'.join(parts)}"
