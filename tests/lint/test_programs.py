"""Whole programs, written in many styles: see programs.txt."""

import re
from pathlib import Path

import pytest

_, *PARTS = re.split(r"^=== (.*)\n", Path(__file__).with_name("programs.txt").read_text(), flags=re.MULTILINE)


@pytest.mark.parametrize("text", PARTS[1::2], ids=PARTS[::2])
def test_exactly_the_marked_lines_are_reported(text, write, check):
    pieces = ["main.py", *re.split(r"^--- (.*)\n", text, flags=re.MULTILINE)]
    marked = []
    for name, code in zip(pieces[::2], pieces[1::2], strict=True):
        write(name, code)
        for number, line in enumerate(code.splitlines(), 1):
            marked += [(kind, name, number) for kind in line.partition("# <- ")[2].split()]
    result = check(".")
    others = [
        (finding["kind"], place["file"], place["line"])
        for finding in result.findings
        for place in finding["related"]
        if place["note"] == "the same here"
    ]
    assert sorted(result.found + [(f"+{kind}", *place) for kind, *place in others]) == sorted(marked)
