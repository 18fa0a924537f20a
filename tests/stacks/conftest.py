"""Each program in programs/ holds many checks, because importing torch and its stacks is most of the cost."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def program(run):
    """program(name, *flags, status=0, ranks=0, env={}): run it, and demand "finished" and the marked findings.

    A line that ends in `# finding: KIND` must be the cause of a finding of that kind. No other finding may appear.
    """

    def run_program(name, *flags, status=0, env=None, **options):
        source = (PROGRAMS / f"{name}.py").read_text()
        result = run(source, *flags, env=OFFLINE | (env or {}), **options)
        story = result.stdout + result.stderr
        assert "finished" in result.stdout and result.status == status, story
        lines = enumerate(source.splitlines(), 1)
        marked = {(line.split("# finding: ")[1], number) for number, line in lines if "# finding: " in line}
        assert {(each["kind"], (each["cause"] or {}).get("line")) for each in result.findings} == marked, story
        return result

    return run_program
