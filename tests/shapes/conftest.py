"""Each program in programs/ holds many checks, because starting its processes is most of the cost."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def shapes(run):
    """shapes(name, *flags, ranks=0): run a program with --shapes-only. `line(mark)` finds a comment in it."""

    def run_program(name, *flags, **options):
        source = (PROGRAMS / f"{name}.py").read_text()
        result = run(source, "--shapes-only", "--memory", "80GiB", *flags, env=OFFLINE, **options)
        result.line = lambda mark: next(n for n, text in enumerate(source.splitlines(), 1) if f"# {mark}" in text)
        result.story = result.stdout + result.stderr
        return result

    return run_program
