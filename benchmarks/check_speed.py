"""How fast `drygpu check` is on a real project, and whether its time is linear.

python benchmarks/check_speed.py PATH/TO/transformers
"""

import argparse
import ast
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from drygpu.config import Config
from drygpu.lint.checker import check

CONFIG = Config()
SAMPLE_LINES = 3000


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    gc.collect()
    start = clock()
    work()
    return clock() - start


def checking(paths: list[Path], jobs: int | None = 1) -> Callable[[], object]:
    return lambda: check(paths, lambda folder: CONFIG, jobs=jobs)


def parse_all(texts: list[str]) -> None:
    gc.disable()
    for text in texts:
        ast.parse(text)
    gc.enable()


def growth(texts: list[str]) -> None:
    """The same models once and ten times, as ten times the files and as one file of ten times the length."""
    sample = ""
    for text in texts:
        if "def forward" in text and "__future__" not in text and (sample + text).count("\n") < SAMPLE_LINES:
            sample += text
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"copy{number}.py") for number in range(10)]
        for path in files:
            path.write_text(sample, encoding="utf-8")
        long = Path(folder, "long.py")
        long.write_text(sample * 10, encoding="utf-8")
        # Ten separate checks give the unit, so that all three measurements last equally long on a noisy machine.
        works = (lambda: [checking([path])() for path in files], checking(files), checking([long]))
        rounds = [[seconds(work) for work in works] for _ in range(3)]
    separate, many, longer = map(min, zip(*rounds, strict=True))
    once = separate / 10
    print(f"ten times the files: {many / once:.1f} times the time; ten times the length: {longer / once:.1f} times")


def findings_growth() -> None:
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (500, 5000):
            path = Path(folder, f"moves{count}.py")
            path.write_text("import torch\n" + "x = torch.ones(3)\nx.cuda()\nprint(x)\n" * count, encoding="utf-8")
            times.append(min(seconds(checking([path])) for _ in range(3)))
    print(f"500 findings: {times[0]:.2f} s; ten times the findings: {times[1] / times[0]:.1f} times the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    paths = sorted(parser.parse_args().project.absolute().rglob("*.py"))
    texts = [path.read_text(encoding="utf-8") for path in paths]
    lines = sum(text.count("\n") for text in texts)
    print(f"{len(paths):,} files, {lines:,} lines", flush=True)
    parsing = seconds(lambda: parse_all(texts))
    print(f"ast.parse alone, CPU time: {lines / parsing:,.0f} lines a second", flush=True)
    one = seconds(checking(paths))
    print(f"one process, CPU time: {lines / one:,.0f} lines a second, {one / parsing:.1f} times the parse", flush=True)
    growth(texts)
    findings_growth()
    print(f"all cores, wall time: {lines / seconds(checking(paths, None), time.perf_counter):,.0f} lines a second")


if __name__ == "__main__":
    main()
