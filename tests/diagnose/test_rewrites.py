"""The programs of bugs/, rewritten. A rewrite that keeps the bug must keep its cause, and a fix must remove it.

Each rewrite runs on a seeded sample. Set ALL_REWRITES=1 to run it on every program.
"""

import ast
import builtins
import json
import os
import random
import re
import textwrap
from pathlib import Path

import pytest

BUGS = sorted(Path(__file__).parent.glob("bugs/*.py"))
BUGS.remove(Path(__file__).parent / "bugs" / "source_deleted_before_the_end.py")
SAMPLE = len(BUGS) if os.environ.get("ALL_REWRITES") else 20
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)


def marks(text):
    return [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# cause")]


def span(node):
    return range(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))), node.end_lineno + 1)


def with_aliases(text, folder):
    """`import torch as pt`, `from torch import nn as nn_2`, and so on."""
    aliases, lines, tree = {}, text.splitlines(), ast.parse(text)
    for statement in (node for node in tree.body if isinstance(node, IMPORTS)):
        for name in (name for name in statement.names if name.asname or "." not in name.name):
            known = name.asname or name.name
            name.asname = aliases[known] = "pt" if known == "torch" else f"alias{len(aliases)}"
        lines[statement.lineno - 1] = ast.unparse(statement)
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in aliases]
    for use in sorted(uses, key=lambda node: -node.col_offset):
        line = lines[use.lineno - 1]
        lines[use.lineno - 1] = line[: use.col_offset] + aliases[use.id] + line[use.end_col_offset :]
    return {folder / "main.py": "\n".join(lines)}


def split_over_files(text, folder):
    """The functions and classes that need none of the script's variables move to a second file."""
    lines, body = text.splitlines(), ast.parse(text).body
    imports = [node for node in body if isinstance(node, IMPORTS)]
    known = {*dir(builtins), *((name.asname or name.name).split(".")[0] for node in imports for name in node.names)}
    moved = []
    for node in (node for node in body if isinstance(node, DEFINITIONS)):
        inside = list(ast.walk(node))
        own = {getattr(each, "arg", None) or getattr(each, "name", None) for each in inside}
        own |= {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        if {each.id for each in inside if isinstance(each, ast.Name)} <= known | own:
            moved.append(node)
            known.add(node.name)
    parts = [lines[number - 1] for node in (*imports, *moved) for number in span(node)]
    gone = {number for node in moved for number in span(node)}
    rest = [line for number, line in enumerate(lines, 1) if number not in gone]
    rest[:0] = [f"from parts import {node.name}" for node in moved]
    return {folder / "main.py": "\n".join(rest), folder / "parts.py": "\n".join(parts)}


def installed(text, folder):
    """The program is a module of a project that pip has installed from a folder."""
    return {folder.parent / "site-packages" / "project" / f"{folder.name}.py": text}


def with_look_alike(text, folder):
    """Each function, class or statement that holds a guilty line gets an unused twin, further up the file."""
    lines, body, twins = text.splitlines(), ast.parse(text).body, []
    for node in (node for node in body if set(span(node)) & set(marks(text))):
        if isinstance(node, ast.ClassDef):
            node.name, node.bases, node.decorator_list = f"Unused{node.name}", [], []
        elif isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = f"unused_{node.name}", []
        twins.append(f"def unused_{node.lineno}():\n{textwrap.indent(ast.unparse(node), '    ')}")
    first = max(node.end_lineno for node in body if isinstance(node, IMPORTS))
    return {folder / "main.py": "\n".join([*lines[:first], *twins, *lines[first:]])}


REWRITES = (with_aliases, split_over_files, installed, with_look_alike)


def write(files):
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return next(iter(files))


@pytest.fixture(scope="module")
def rewritten(run_all, tmp_path_factory):
    """{rewrite: [(the bug's name, its guilty lines, the causes that were named)]}"""
    root, programs = tmp_path_factory.mktemp("rewrites"), []
    record = root / "site-packages" / "project-1.0.dist-info"
    write({record / "direct_url.json": json.dumps({"url": "file:///project", "dir_info": {}})})
    write({record / "RECORD": "project/__init__.py,,"})
    for rewrite in REWRITES:
        for bug in random.Random(rewrite.__name__).sample(BUGS, SAMPLE):
            files = rewrite(bug.read_text(), root / f"{rewrite.__name__}_{bug.stem}")
            guilty = {(str(path), line) for path, text in files.items() for line in marks(text)}
            programs.append((rewrite, bug.stem, guilty, write(files)))
    outcomes = run_all([script for *_, script in programs], path=root / "site-packages")
    results = {rewrite: [] for rewrite in REWRITES}
    for rewrite, name, guilty, script in programs:
        named = {(each.cause.file, each.cause.line) for each in outcomes[script].findings if each.cause}
        results[rewrite].append((name, guilty, named))
    return results


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewritten_bug_keeps_its_cause(rewritten, rewrite):
    wrong = [(name, sorted(named)) for name, guilty, named in rewritten[rewrite] if named - guilty]
    lost = [name for name, _, named in rewritten[rewrite] if not named]
    assert not wrong and len(lost) <= 0.02 * SAMPLE, f"wrong: {wrong}, lost: {lost}"


def follow(finding):
    """The file with the finding's advice applied to the letter, or None if the advice is not code."""
    tree, line = ast.parse(Path(finding.cause.file).read_text()), finding.cause.line
    lines = Path(finding.cause.file).read_text().splitlines()
    here = [node for node in ast.walk(tree) if getattr(node, "lineno", None) == line]
    if match := re.match(r"Replace `(.*?)` with `(.*?)`", finding.fix):
        node, new = next(node for node in here if ast.unparse(node) == match[1]), match[2]
    elif match := re.match(r"Pass `(\w+=.*?)` to (?:each )?`(.*?)`\.", finding.fix):
        name, _, value = match[1].partition("=")
        for call in (node for node in here if isinstance(node, ast.Call) and ast.unparse(node.func) == match[2]):
            call.keywords += [] if name in ast.unparse(call) else [ast.keyword(name, ast.parse(value).body[0].value)]
        return "\n".join([*(line for line in lines if line.startswith("# ")), ast.unparse(tree)])
    elif match := re.match(r"(?:Move it too|Move each batch as it arrives): `(.*?)`", finding.fix):
        node = next(node for node in here if isinstance(node, ast.stmt))
        node = node.body[0] if isinstance(node, ast.For) else node
        new = f"{match[1]}\n{' ' * node.col_offset}{ast.get_source_segment(os.linesep.join(lines), node)}"
    else:
        return None
    before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
    return "\n".join([*lines[: node.lineno - 1], before + new + after, *lines[node.end_lineno :]])


def test_advice_that_is_code_mends_the_line(run_all, outcomes, tmp_path):
    findings = {bug: outcomes[bug].findings[0] for bug in BUGS if not bug.stem.startswith("ends_")}
    mended = {bug: text for bug, finding in findings.items() if finding.cause and (text := follow(finding))}
    scripts = {bug: write({tmp_path / bug.name: text}) for bug, text in mended.items()}
    after = run_all(list(scripts.values()))
    assert len(scripts) > 40
    useless = {}
    for bug, script in scripts.items():
        # A program may have a second such bug, which the first one hid.
        further = {each.message for each in after[script].findings} - {findings[bug].message}
        further = further or [each for each in findings[bug].related if "needs the same change" in each.note]
        if after[script].status and not further:
            useless[bug.name] = (findings[bug].fix, after[script].output.splitlines()[-1])
    assert not useless, "\n".join(map(str, useless.items()))
