"""Draws the README's picture from a real run: python scripts/picture.py > docs/diagnosis.svg"""

import html
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import drygpu

COLUMNS, CHARACTER, LINE, MARGIN = 104, 8.45, 20, 18
COLOURS = {"31": "#ff7b72", "32": "#7ee787", "33": "#e3b341", "34": "#79c0ff", "35": "#d2a8ff", "36": "#56d4dd"}


def diagnosis() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(Path(drygpu.__file__).with_name("demos") / "ensemble/bug.py", Path(folder, "train.py"))
        command = [sys.executable, "-m", "drygpu", "run", "train.py"]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"FORCE_COLOR": "1"}, capture_output=True, text=True
        )
    lines = done.stderr.splitlines()
    error = next(number for number, line in enumerate(lines) if line.startswith("RuntimeError"))
    return ["\x1b[1m$ drygpu run train.py\x1b[0m", "\x1b[2m...\x1b[0m", *lines[error:]]


def rows(line: str) -> list[str]:
    """A line of terminal output as wrapped rows of SVG text."""
    styles, text, codes = [], "", [""]
    for position, part in enumerate(re.split(r"\x1b\[([\d;]*)m", line)):
        if position % 2:
            codes = part.split(";")
            continue
        colour = next((COLOURS[code] for code in codes if code in COLOURS), "#8b949e" if "2" in codes else "#e6edf3")
        styles += [f'fill="{colour}"' + (' font-weight="bold"' if "1" in codes else "")] * len(part)
        text += part
    drawn, start = [], 0
    for row in textwrap.wrap(text, COLUMNS, drop_whitespace=False) or [""]:
        spans: list[list[str]] = []
        for character, style in zip(row, styles[start:], strict=False):
            if not spans or spans[-1][0] != style:
                spans.append([style, ""])
            spans[-1][1] += character
        drawn.append("".join(f"<tspan {style}>{html.escape(words)}</tspan>" for style, words in spans))
        start += len(row)
    return drawn


def main() -> None:
    drawn = [row for line in diagnosis() for row in rows(line)]
    width, height = round(COLUMNS * CHARACTER) + 2 * MARGIN, len(drawn) * LINE + 2 * MARGIN
    font = 'font-family="monospace" font-size="14"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {font}>')
    print(f'<rect width="{width}" height="{height}" rx="8" fill="#0d1117"/>')
    for number, row in enumerate(drawn):
        print(f'<text x="{MARGIN}" y="{MARGIN + 14 + number * LINE}" xml:space="preserve">{row}</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
