"""`pytest --drygpu`, through small suites. Each suite runs once, and several tests read its results."""

import re
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml", "junit.xml"]
PLUGIN = ["-p", "drygpu.pytest_plugin"]
ONLY_NAMED_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

ONE_PROCESS = """
import multiprocessing
import pytest, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 2)]

    def forward(self, x):
        return self.layers[0](x)

def misplace():
    Net().cuda()(torch.ones(2, 2, device="cuda"))

def test_error_expected_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=misplace)
    child.start()
    child.join()
    assert child.exitcode == 1

@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpus():
    assert torch.ones(2, device="cuda:1").sum().item() == 2

def test_error_expected():
    with pytest.raises(RuntimeError):
        torch.ones(2) + torch.ones(2, device="cuda")

@pytest.mark.xfail
def test_known_bug():
    torch.ones(2, device="cuda").numpy()

def test_ordinary_failure():
    assert 1 == 2

def test_bug():
    misplace()
"""
LEAKS = """
import pytest, torch
from drygpu.protocol import records
from drygpu.findings import Finding

def test_spoils():
    torch.cuda.set_device(1)
    torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].cpu()

def test_after_spoiling():
    assert torch.ones(1, device="cuda").device.index == 0

@pytest.fixture(scope="class")
def second_gpu():
    torch.cuda.set_device(1)

@pytest.mark.usefixtures("second_gpu")
@pytest.mark.parametrize("turn", [1, 2])
class TestChosenDevice:
    def test_kept(self, turn):
        assert torch.cuda.current_device() == 1

def test_warns():
    assert torch.cuda.current_device() == 0
    records.write_finding(Finding("timeout", "warning", "Words of a warning."))
"""
RANKS = """
import multiprocessing, os, time
import pytest, torch, torch.distributed as dist

def lonely(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    if rank == 0:
        dist.barrier()
    dist.destroy_process_group()

def test_hangs_and_waits_for_ever(tmp_path):
    for rank in range(2):
        multiprocessing.get_context("fork").Process(target=lonely, args=(rank, tmp_path / "store")).start()
    time.sleep(600)

@pytest.fixture
def rank():
    return dist.get_rank()

@pytest.mark.drygpu(ranks=2)
@pytest.mark.parametrize("base", [10])
def test_fails_on_one_rank(rank, base, tmp_path):
    (tmp_path / str(rank)).touch()
    dist.barrier()
    print("files", len(list(tmp_path.iterdir())), "device", torch.cuda.current_device(), flush=True)
    dist.barrier()
    assert base + rank == 10
    dist.barrier()

@pytest.mark.drygpu(ranks=3)
def test_too_many_ranks():
    pass
"""
DEATHS = """
import multiprocessing, subprocess, sys, threading
import pytest, torch

def die():
    torch.ones(1, device="cuda")
    1 / 0

def finished(worker):
    worker.start()
    worker.join()
    return worker

def test_unnoticed_child():
    finished(multiprocessing.get_context("fork").Process(target=die))

def test_expected_child():
    assert finished(multiprocessing.get_context("fork").Process(target=die)).exitcode == 1

def test_unnoticed_command():
    subprocess.run([sys.executable, "dies.py"])

def test_expected_command():
    assert subprocess.run([sys.executable, "dies.py"]).returncode == 3

def test_unnoticed_thread():
    finished(threading.Thread(target=die))

def test_thread_with_a_hook(monkeypatch):
    errors = []
    monkeypatch.setattr(threading, "excepthook", errors.append)
    finished(threading.Thread(target=die))
    assert errors

@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_thread_with_a_filter():
    finished(threading.Thread(target=die))
"""


def documented_example():
    manual = (Path(__file__).parents[2] / "docs" / "pytest.md").read_text()
    return next(block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "mark.drygpu" in block)


def outcomes(place):
    """Each test's outcome and text, from the JUnit file."""
    found = {}
    for case in ElementTree.parse(place.folder / "junit.xml").iter("testcase"):
        result = next(iter(case), None)
        found[case.get("name")] = ("passed", "") if result is None else (result.tag, result.text or "")
    return found


@pytest.fixture(scope="module")
def suite(place_in):
    place = place_in("suite")
    place.write("test_a.py", RANKS)  # first, because it forks
    place.write("test_b.py", documented_example())
    place.write("test_c.py", LEAKS)
    place.write("test_d.py", ONE_PROCESS)
    done = place.call(*PYTEST, *PLUGIN, "--drygpu", "2", "--drygpu-report", "report.json", env=ONLY_NAMED_PLUGINS)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout, outcomes(place), place.report()


def test_gpu_tests_run_and_the_last_lines_say_what_was_exercised(suite):
    output, results, _ = suite
    assert results["test_gpus"][0] == "passed"
    assert re.search(r"^drygpu: exercised GPUs 0, 1; 2 ranks; \d+ collectives$", output, re.MULTILINE)


def test_a_failure_carries_its_diagnosis(suite):
    _, results, _ = suite
    assert "error[unregistered-module]" in results["test_bug"][1]
    assert "cause: test_d.py:8" in results["test_bug"][1]
    assert "drygpu" not in results["test_ordinary_failure"][1]


def test_expected_errors_are_no_findings(suite):
    _, _, report = suite
    kinds = [finding["kind"] for finding in report["findings"]]
    assert kinds == ["collective-on-some-ranks", "device-assert", "unregistered-module", "timeout"]


def test_a_hang_fails_its_test_alone(suite):
    _, results, report = suite
    assert "error[collective-on-some-ranks]" in results["test_hangs_and_waits_for_ever"][1]
    assert results["test_every_rank_gets_the_sum"][0] == "passed"
    assert report["outcome"] == "hung"


def test_state_does_not_leak_but_a_wide_fixtures_choice_stays(suite):
    _, results, _ = suite
    assert results["test_spoils"][0] == "failure"
    assert {results[f"test_{name}"][0] for name in ("after_spoiling", "kept[1]", "kept[2]", "warns")} == {"passed"}


def test_warnings_of_passing_tests_are_summarised(suite):
    assert re.search(r"=+ drygpu =+\nwarning\[timeout\]: Words of a warning.", suite[0])


def test_a_marked_test_shows_the_rank_that_failed_and_each_ranks_output(suite):
    output, results, _ = suite
    text = results["test_fails_on_one_rank[10]"][1]
    assert text.startswith("Rank 1 failed first.")
    assert "assert (10 + 1) == 10" in text
    assert "error[" not in text
    assert re.search(r"output of rank 1 call -+\nfiles 2 device 1\n", output)
    assert results["test_too_many_ranks"][0] == "skipped"


def test_xdist(here):
    here.write("test_one.py", ONE_PROCESS)
    here.write("test_ranks.py", documented_example())
    flags = ["-p", "xdist.plugin", "-n", "2", "--drygpu", "2", "--drygpu-report", "report.json"]
    done = here.call(*PYTEST, *PLUGIN, *flags, env=ONLY_NAMED_PLUGINS)
    assert "2 failed, 4 passed, 1 xfailed" in done.stdout
    assert "error[unregistered-module]" in outcomes(here)["test_bug"][1]
    assert [finding["kind"] for finding in here.report()["findings"]] == ["unregistered-module"]
    assert here.report()["exercised"]["ranks"] == 2


def test_under_drygpu_run_without_the_plugin_installed(here):
    here.write("test_one.py", ONE_PROCESS.replace("target=misplace", "target=lambda: torch.ones(1).cuda().numpy()"))
    done = here.drygpu(
        "run", "--report", "report.json", *PYTEST, "-W", "error::pytest.PytestWarning", env=ONLY_NAMED_PLUGINS
    )
    assert done.returncode == 1
    assert "error[unregistered-module]" in outcomes(here)["test_bug"][1]
    assert [finding["kind"] for finding in here.report()["findings"]] == ["unregistered-module"]


def test_without_the_option_it_is_idle(here):
    source = """
        import os, sys, pytest
        def test_idle():
            assert not {"torch", "psutil", "drygpu.testing"} & set(sys.modules)
            assert "DRYGPU_SETTINGS" not in os.environ
        @pytest.mark.drygpu(ranks=2)
        def test_ranks():
            assert False
    """
    here.write("test_idle.py", source)
    done = here.call(*PYTEST, *PLUGIN, "--strict-markers", env=ONLY_NAMED_PLUGINS)
    assert "1 passed, 1 skipped" in done.stdout
    assert "drygpu:" not in done.stdout


@pytest.mark.parametrize(
    ("severity", "flags", "status"), [("warning", [], 0), ("warning", ["--drygpu-strict"], 1), ("unsupported", [], 125)]
)
def test_exit_status_when_a_passing_test_has_a_finding(here, severity, flags, status):
    source = f"""
        from drygpu import findings; from drygpu.protocol import records
        def test_passes():
            records.write_finding(findings.Finding("unsupported", {severity!r}, "Words."))
    """
    here.write("test_one.py", textwrap.dedent(source))
    done = here.call(*PYTEST, *PLUGIN, "--drygpu", "0", *flags, env=ONLY_NAMED_PLUGINS)
    assert done.returncode == status
    assert f"{severity}[unsupported]: Words." in done.stdout


def test_a_suite_that_used_no_gpu_is_unchecked(here):
    here.write("test_one.py", "def test_passes(): pass")
    done = here.call(*PYTEST, *PLUGIN, "--drygpu", "2", "--drygpu-report", "report.json", env=ONLY_NAMED_PLUGINS)
    assert (done.returncode, here.report()["outcome"]) == (125, "unchecked")
    assert "drygpu: nothing checked: no GPU was used" in done.stdout
    assert here.call(*PYTEST, *PLUGIN, "--drygpu", "2", "--collect-only", env=ONLY_NAMED_PLUGINS).returncode == 0


def test_a_death_fails_a_test_unless_the_test_looked(here):
    here.write("test_one.py", DEATHS)
    here.write("dies.py", "import torch\ntorch.ones(1).cuda()\nraise SystemExit(3)")
    here.call(*PYTEST, *PLUGIN, "--drygpu", "2", env=ONLY_NAMED_PLUGINS)
    results = outcomes(here)
    assert {name for name, (outcome, _) in results.items() if outcome != "passed"} == {
        f"test_unnoticed_{what}" for what in ("child", "command", "thread")
    }
    assert "error[unnoticed-failure]: A thread died of ZeroDivisionError" in results["test_unnoticed_thread"][1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "early", *PLUGIN, "--drygpu", "2"], "comes too late: torch was imported by a plugin"),
        ([*PLUGIN, "--drygpu", "many"], "from 0 to 64"),
        ([*PLUGIN, "--drygpu-strict"], "need --drygpu N"),
        ([*PLUGIN, "--drygpu", "2"], "drygpu(ranks=N)"),
    ],
)
def test_it_stops_and_says_why(here, arguments, words):
    here.write("early.py", "import sys; sys.modules['torch'] = sys")
    here.write("test_one.py", "import pytest\n@pytest.mark.drygpu(gpus=2)\ndef test_one(): pass")
    done = here.call(*PYTEST, *arguments, env=ONLY_NAMED_PLUGINS)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert words in done.stderr
