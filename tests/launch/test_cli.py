"""The command line: help, wrong calls, and refusals that come before the program starts."""

import re
import sys

import pytest

import drygpu
from drygpu import cli, findings
from drygpu.launch import option_values


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def in_process(*arguments):
        try:
            status = cli.main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return in_process


def test_version(call):
    assert call("--version") == (0, f"drygpu {drygpu.__version__}\n", "")


def test_help_lists_every_command_and_each_has_its_own(call):
    status, text, _ = call("--help")
    assert status == 0
    assert "examples:" in text
    commands = re.findall(r"^  (\w+)  +\w", text.partition("commands:")[2], re.MULTILINE)
    assert commands == ["run", "fit", "compare", "check", "demo", "explain", "doctor"]
    for command in commands:
        status, text, _ = call(command, "--help")
        assert (status, text.split()[:3]) == (0, ["usage:", "drygpu", command])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 125, "usage"),
        (["train.py"], 125, "Did you mean `drygpu run train.py`?"),
        (["fly"], 125, "Choose from run, "),
        (["check", "--format", "xml", "."], 2, "xml"),
        (["run"], 125, "name the program"),
        (["run", "--gpus"], 125, "expected one argument"),
        (["run", "--gpu", "2", "true"], 125, "unrecognized arguments: --gpu"),
        (["run", "--gpus", "65", "true"], 125, "from 0 to 64"),
        (["run", "--gpus=-1", "true"], 125, "from 0 to 64"),
        (["run", "--nodes", "0", "true"], 125, "from 1 to 16384"),
        (["run", "--nodes", "65", "true"], 125, "need --shapes-only"),
        (["run", "--live-ranks", "0,1", "true"], 125, "--live-ranks needs --shapes-only"),
        (["run", "--shapes-only", "--live-ranks", "1,2", "true"], 125, "lacks rank 0"),
        (["run", "--shapes-only", "--live-ranks", "0,3-1", "true"], 125, "not a list of ranks"),
        (["run", "--shapes-only", "--hollow-above", "1", "true"], 125, "from 16B to 64MiB"),
        (["run", "--html", "same", "--report", "same", "true"], 125, "name the same file"),
        (["fit", "--vary", "batch=8:1", "true"], 125, "the lowest first"),
        (["fit", "--vary", "batch=1:8", "true", "{size}"], 125, "has no {batch}"),
        (["run", "--memory", "16", "true"], 125, "such as 512MiB"),
        (["run", "--gpu-model", "Z9", "true"], 125, "Choose from T4"),
        (["run", "--timeout", "nan", "true"], 125, "seconds above 0"),
        (["run", "--report", "missing/report.json", "true"], 125, "No such file or directory"),
        (["run", "--report", ".", "true"], 125, "names a folder"),
        (["run", "-m"], 125, "needs the name of a module"),
        (["run", "-m", "no_such_module.train"], 127, "no module named 'no_such_module'"),
        (["run", "missing.py"], 127, "no such file"),
        (["run", "no-such-command"], 127, "command not found"),
        (["run", "./"], 126, "is a folder"),
        (["demo", "nothing"], 125, "ensemble"),
        (["explain", "timeot"], 125, "Did you mean timeout"),
    ],
)
def test_wrong_call(call, arguments, status, words):
    actual, out, err = call(*arguments)
    assert (actual, out) == (status, "")
    assert words in err


def test_file_that_cannot_be_executed(here):
    here.write("train.sh", "echo started")
    refused = here.drygpu("run", "./train.sh")
    assert (refused.returncode, refused.stdout) == (126, "")
    assert "chmod +x" in refused.stderr
    (here.folder / "train.sh").chmod(0o755)
    assert here.drygpu("run", "./train.sh").stdout == "started\n"
    here.write("train.sh", "#!/no/such/shell")
    assert here.drygpu("run", "./train.sh").returncode == 127


def test_bad_configuration_stops_the_run_before_it_starts(here):
    here.write("pyproject.toml", "[tool.drygpu]\nignore = ['timeot']")
    done = here.drygpu("run", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "")
    assert "Did you mean 'timeout'?" in done.stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [("16GiB", 16 << 30), ("16g", 16 << 30), ("1.5 GB", 1_500_000_000), ("512Mi", 512 << 20), (1 << 30, 1 << 30)],
)
def test_memory_sizes(text, size):
    assert option_values.memory(text) == size


def test_explain(call):
    assert call("explain", "timeout") == (0, findings.explanation("timeout"), "")
    assert [line.split()[0] for line in call("explain")[1].splitlines()] == findings.kinds()


def test_importing_the_package_and_launching_stay_light(here):
    program = """
        import sys
        import drygpu
        assert [name for name in sys.modules if name.startswith("drygpu")] == ["drygpu"]
        from drygpu import cli
        cli.main(["run", sys.executable, "-c", "pass"])
        print(sorted({"torch", "libcst", "pytest", "drygpu.diagnose.errors", "drygpu.lint"} & set(sys.modules)))
    """
    assert here.call(sys.executable, here.write("light.py", program)).stdout == "[]\n"
    assert {"enable", "place", "unwrap", "load_state", "__version__"} <= set(dir(drygpu))
