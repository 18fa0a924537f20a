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
    assert sorted(check(".").found) == sorted(marked)
