"""The command itself: its exit statuses, its report, and what it does with the user's files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from drygpu import cli, findings
from drygpu.launch.compare.outputs import Outputs, Shelf
from drygpu.protocol import training
from drygpu.protocol.training import Renamed, Wrote

RESUMES = """
import os, sys, torch
model = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
assert sys.argv[1] == str(torch.cuda.device_count()) and open("best.txt").read() == "mine"
os.mkdir("out")
if os.path.exists("last.pt"):
    model.load_state_dict(torch.load("last.pt"))
for batch in torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True):
    optimizer.zero_grad()
    model(batch.cuda()).square().mean().backward()
    torch.save(model.state_dict(), "last.pt")
    with open("best.txt", "w") as file:
        file.write(sys.argv[1])
    optimizer.step()
"""


@pytest.fixture
def drygpu(tmp_path, plain_environment):
    def call(*arguments):
        command = [sys.executable, "-m", "drygpu", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=plain_environment, input="", capture_output=True, text=True)

    return call


def test_neither_run_resumes_and_the_users_files_stay(tmp_path, drygpu):
    (tmp_path / "train.py").write_text(RESUMES)
    (tmp_path / "best.txt").write_text("mine")
    done = drygpu("compare", "--batches", "2", "--steps", "2", "--report", "report.json", "train.py", "{gpus}")
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[-1].startswith("drygpu: same on 2 GPUs as on 1 GPU: 2 steps compared")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["outcome"], report["findings"], report["exercised"]["gpus"]) == ("passed", [], [0, 1])
    assert not any("left a process" in note for note in report["notes"])
    (shelf,) = tmp_path.glob("drygpu-compare-*")
    assert {each.name for each in tmp_path.iterdir()} == {"train.py", "best.txt", "report.json", shelf.name}
    assert [(shelf / run / "best.txt").read_text() for run in ("run-1", "run-2")] == ["2", "1"]
    assert (tmp_path / "best.txt").read_text() == "mine"


def test_the_silent_demo(drygpu):
    done = drygpu("demo", "silent")
    assert done.returncode == 0, done.stderr
    assert re.search(r"error\[training-differs\].*cause: train.py:\d+\n.*F.cross_entropy", done.stderr, re.DOTALL)
    assert "drygpu: different" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("drygpu: same")


@pytest.mark.parametrize(("source", "words"), [("pass", "used no GPU"), ("raise KeyError", "did not run to its end")])
def test_a_program_that_trains_nothing_is_not_the_same(tmp_path, drygpu, source, words):
    (tmp_path / "train.py").write_text(source)
    done = drygpu("compare", "train.py")
    assert done.returncode == 125
    assert words in done.stderr
    assert done.stderr.splitlines()[-1].startswith("drygpu: not compared")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 125, "name the program"),
        (["--gpus", "1", "true"], 125, "leaves nothing to compare"),
        (["--vs", "", "true"], 125, "--vs needs a command"),
        (["--vs", "true 'open", "true"], 125, "cannot be split into words"),
        (["--vs", "absent.py", "true"], 127, "no such file"),
    ],
)
def test_a_wrong_call_runs_nothing(capsys, arguments, status, words):
    assert cli.main(["compare", *arguments]) == status
    said = capsys.readouterr().err
    assert words in said
    assert "run 1" not in said


def test_a_rotated_checkpoint_gets_its_name_back_and_prepared_data_stays(tmp_path, monkeypatch):
    trace, here = tmp_path / "trace", tmp_path / "here"
    for folder in (trace, here / "old", here / "data"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(here)
    outputs = Outputs(Shelf(), str(trace))
    for name, text in {"old/last.pt": "the user's", "last.pt": "the run's", "data/rows": "prepared"}.items():
        Path(name).write_text(text)
    written = [Wrote(str(here / name), name == "last.pt") for name in ("data", "data/rows", "old", "last.pt")]
    for event in (*written, Renamed(str(here / "last.pt"), str(here / "old/last.pt"))):
        training.append(training.path_of(str(trace), "remarks"), event)
    assert outputs.hand_back() == ()
    assert [Path(name).read_text() for name in ("last.pt", "data/rows")] == ["the user's", "prepared"]
    assert [each.read_text() for each in here.glob("drygpu-compare-*/run-1/last.pt")] == ["the run's"]


def test_the_examples_of_the_kinds_page(server, tmp_path):
    found = []
    for source in re.findall(r"```python\n(.*?)```", findings.explanation("training-differs"), re.DOTALL):
        (tmp_path / "example.py").write_text(source)
        report = server.compare(tmp_path / "example.py", tmp_path).report
        found.append((report.outcome, [(each.kind, bool(each.cause)) for each in report.findings]))
    assert found == [("failed", [("training-differs", True)]), ("passed", [])]
