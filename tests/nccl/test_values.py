"""Whole programs under torchrun. Each checks its own numbers, and none may get a finding."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("name", ["ddp", "sharded"])
def test_training_equals_one_cpu_process_on_the_whole_batch(run, name):
    result = run((PROGRAMS / f"{name}.py").read_text(), "--timeout=240", ranks=2)
    assert (result.status, result.stdout.count("ok"), result.findings) == (0, 2, []), result.stderr
    assert result.report["exercised"]["ranks"] == 2


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_call_gives_the_right_values(expect, ranks):
    source = (PROGRAMS / "values.py").read_text()
    source = source.replace('("nccl")', '("nccl", os.environ["STORE"], rank=rank, world_size=world)')
    assert expect("passed", None, source, ranks).output.count("ok") == ranks
