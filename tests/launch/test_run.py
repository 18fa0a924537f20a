"""What `drygpu run` passes to a program, and what it makes of the way the program ends."""

import json
import os
import sys

import pytest

RECORDING = """
from drygpu.protocol import events, records
from drygpu.findings import Finding, Location
from drygpu.settings import Settings
from drygpu.machine.start import lifetime
records.start(Settings.from_environment())
lifetime.watch()
records.write(events.UsedGpu(1))
"""


def finding_program(kind, severity):
    return RECORDING + f"records.write_finding(Finding({kind!r}, {severity!r}, 'Words.', Location(__file__, 1)))\n"


@pytest.mark.parametrize("program", [["show.py"], ["-m", "show"], ["--", "-mshow"], ["--", sys.executable, "show.py"]])
def test_arguments_input_and_status_are_the_programs_own(here, program):
    here.write("show.py", "import sys; print(sys.argv[1:], input()); sys.exit(7)")
    done = here.drygpu("run", "--strict", *program, "--gpus", "x", "--", "-h", "a b", input="typed\n")
    assert (done.returncode, done.stdout) == (7, "['--gpus', 'x', '--', '-h', 'a b'] typed\n")


def test_inherited_files_stay_open(here):
    done = here.call("sh", "-c", '"$0" -m drygpu run sh -c "echo third >&3" 3>&1', sys.executable)
    assert done.stdout == "third\n"


def test_a_run_that_used_no_gpu_does_not_look_like_a_pass(here):
    done = here.drygpu("run", "--report", "report.json", "true")
    assert (done.returncode, here.report()["outcome"]) == (125, "unchecked")
    assert here.drygpu("run", "--gpus", "0", "true").returncode == 0
    assert done.stderr.splitlines()[-1] == "drygpu: nothing checked: no GPU was used, so no GPU code was checked"
    assert here.report()["exercised"] == {"gpus": [], "ranks": 0, "collectives": 0}


@pytest.mark.parametrize(
    ("severity", "flags", "status", "outcome"),
    [
        ("warning", [], 0, "passed"),
        ("warning", ["--strict"], 1, "passed"),
        ("error", [], 1, "failed"),
        ("unsupported", [], 125, "unsupported"),
        ("unsupported", ["--strict"], 1, "unsupported"),
    ],
)
def test_program_that_exits_with_zero_and_a_finding(here, severity, flags, status, outcome):
    here.write("train.py", finding_program("timeout", severity))
    done = here.drygpu("run", "--report", "report.json", *flags, "train.py")
    assert (done.returncode, here.report()["outcome"]) == (status, outcome)
    assert here.report()["findings"][0]["cause"] == {"file": "train.py", "line": 1}
    assert done.stderr.endswith("exercised GPU 1\n")


def test_ignored_warnings_are_counted_and_fail_nothing(here):
    here.write("a.py", finding_program("timeout", "warning"))
    here.write("b.py", "pass  # drygpu: ignore[crash-signal]" + finding_program("crash-signal", "warning"))
    here.write("pyproject.toml", "[tool.drygpu]\nignore = ['timeout']")
    done = here.drygpu("run", "--strict", "sh", "-c", '"$0" a.py && "$0" b.py', sys.executable)
    assert (done.returncode, done.stderr) == (
        0,
        "drygpu: passed (2 findings hidden by ignore or select): exercised GPU 1\n",
    )


@pytest.mark.parametrize(
    ("severity", "status", "outcome"), [("error", 1, "failed"), ("unsupported", 125, "unsupported")]
)
def test_ignoring_a_finding_does_not_make_a_pass(here, severity, status, outcome):
    here.write("train.py", finding_program("timeout", severity))
    here.write("pyproject.toml", "[tool.drygpu]\nignore = ['timeout']")
    done = here.drygpu("run", "--report", "report.json", "train.py")
    assert (done.returncode, here.report()["outcome"]) == (status, outcome)
    assert (here.report()["findings"], here.report()["hidden"]) == ([], 1)


@pytest.mark.parametrize(("name", "status", "kinds"), [("TERM", 143, []), ("KILL", 137, ["crash-signal"])])
def test_death_by_signal(here, name, status, kinds):
    done = here.drygpu("run", "--report", "report.json", "sh", "-c", f"kill -{name} $$")
    assert (done.returncode, here.report()["outcome"]) == (status, "failed")
    assert [finding["kind"] for finding in here.report()["findings"]] == kinds


@pytest.mark.parametrize(
    ("edit", "shown"), [("os.remove(__file__)", "train.py:1"), ("open(__file__, 'w').write('new')", "during the run")]
)
def test_source_that_is_missing_or_changed_at_the_end(here, edit, shown):
    here.write("train.py", finding_program("timeout", "warning") + f"import os; {edit}")
    done = here.drygpu("run", "train.py")
    assert done.returncode == 0
    assert shown in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_at_report_time(here):
    here.write("train.py", finding_program("timeout", "warning"))
    done = here.drygpu("run", "--report", "/dev/full", "train.py")
    assert done.returncode == 125
    assert "No space left on device" in done.stderr
    assert "warning[timeout]" in done.stderr
    assert here.drygpu("run", "--report", "/dev/full", "sh", "-c", "exit 3").returncode == 3
    assert here.call("sh", "-c", '"$0" -m drygpu run --gpus 0 true 2>/dev/full', sys.executable).returncode == 0


def test_report_is_whole_or_absent(here):
    (here.folder / "out").mkdir()
    here.drygpu("run", "--report", "out/report.json", "true")
    done = here.call("sh", "-c", 'ulimit -f 0; "$0" -Bm drygpu run --report out/report.json true', sys.executable)
    assert done.returncode == 125
    assert list((here.folder / "out").iterdir()) == []


@pytest.mark.parametrize("text", ["print('training')", '{"lr": 0.1}', "[1]"])
def test_a_report_replaces_no_other_file(here, text):
    precious = here.write("precious", text)
    done = here.drygpu("run", "--report", "precious", "touch", "started")
    assert (done.returncode, precious.read_text(), (here.folder / "started").exists()) == (125, text, False)
    assert "not a report" in done.stderr


def test_a_report_does_not_replace_what_the_program_wrote_there(here):
    done = here.drygpu("run", "--gpus", "0", "--report", "results.json", "sh", "-c", "echo 0.93 > results.json")
    assert (done.returncode, (here.folder / "results.json").read_text()) == (125, "0.93\n")


def test_report_to_standard_output(here):
    assert json.loads(here.drygpu("run", "--report", "/dev/stdout", "true").stdout)["outcome"] == "unchecked"


def test_two_runs_at_once_keep_their_findings_apart(here):
    for kind in ("timeout", "crash-signal"):
        here.write(f"{kind}.py", finding_program(kind, "warning") + "print(flush=True); input()")
    runs = {kind: here.start("run", "--report", f"{kind}.json", f"{kind}.py") for kind in ("timeout", "crash-signal")}
    for run in runs.values():
        run.stdout.readline()
    for kind, run in runs.items():
        run.communicate("\n")
        assert [finding["kind"] for finding in here.report(f"{kind}.json")["findings"]] == [kind]


def test_a_long_temporary_folder_still_fits_the_socket(here):
    folder = here.folder / ("long" * 30)
    folder.mkdir()
    assert here.drygpu("run", "--gpus", "0", "true", env={"TMPDIR": str(folder)}).returncode == 0


def test_each_node_gets_the_rendezvous_variables(here):
    script = 'echo "$NODE_RANK $PET_NODE_RANK $RANK $NNODES $PET_NNODES $PET_MASTER_ADDR $MASTER_PORT $PET_MASTER_PORT"'
    rows = sorted(line.split() for line in here.drygpu("run", "--nodes", "3", "sh", "-c", script).stdout.splitlines())
    port = rows[0][-1]
    assert rows == [[node, node, node, "3", "3", "127.0.0.1", port, port] for node in "012"]


def test_the_first_node_to_fail_gives_the_status(here):
    assert here.drygpu("run", "--nodes", "2", "sh", "-c", 'exit "$((NODE_RANK * 9))"').returncode == 9


def test_a_fault_in_the_diagnosis_does_not_change_the_result(here):
    here.write(
        "train.py",
        RECORDING + "records.write(events.Failed('step', 'Error', None, {'errors': 1}))\nraise SystemExit(6)",
    )
    done = here.drygpu("run", "--report", "report.json", "train.py")
    assert (done.returncode, here.report()["outcome"]) == (6, "failed")
    assert "drygpu failed while reading the snapshot of an error" in done.stderr
