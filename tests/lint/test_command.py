"""Options, exit status, file discovery and configuration."""

import os
import subprocess
import sys
import types

import pytest

from drygpu.findings import kinds
from drygpu.lint import checker
from drygpu.lint.checker import FILES_PER_BATCH
from drygpu.lint.rule import all_rules

BUG = "import torch\nx = torch.ones(3).cuda()\nx.numpy()\n"
TWO_BUGS = BUG + "y = torch.ones(3)\ny.cuda()\nprint(y)\n"


def files_of(result):
    return sorted(file for _, file, _ in result.found)


def test_status_and_last_line(write, check):
    write("good.py", "import torch\n")
    write("bad.py", BUG)
    good, bad = check("good.py", format="text"), check(".", format="text")
    assert (good.status, good.out) == (0, "drygpu check: no findings in 1 file (1 line)\n")
    assert bad.status == 1
    assert bad.out.startswith("error[must-be-on-cpu]: x is on cuda:0, but numpy() needs the CPU.\n")
    assert bad.out.endswith("drygpu check: 1 finding in 2 files (4 lines)\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py: no such file or folder"),
        (["--select", "discarded-moves", "."], "Did you mean 'discarded-move'?"),
        (["--diff", "."], "cannot be combined with --format json"),
        (["--change-keys", "."], "needs --fix or --diff"),
        (["--jobs", "0", "."], "at least 1"),
    ],
)
def test_a_wrong_call_is_explained(arguments, message, check):
    result = check(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_an_empty_folder_says_that_nothing_was_checked(check):
    assert "nothing was checked" in check(".", format="text").out


def test_gitignore_environments_and_exclude(write, check):
    write(".git/HEAD", "")
    write(".gitignore", "runs/\n*_old.py\n!\n")
    write("src/.gitignore", "!kept_old.py\n")
    write("env/pyvenv.cfg", "")
    write("pyproject.toml", '[tool.drygpu]\nexclude = ["src/vendor"]\n')
    for name in ("src/a.py", "src/a_old.py", "src/kept_old.py", "src/runs/b.py", "src/vendor/c.py", "env/d.py"):
        write(name, BUG)
    assert files_of(check(".")) == files_of(check("src")) == ["src/a.py", "src/kept_old.py"]
    assert files_of(check("src/a_old.py", "src/vendor/c.py")) == ["src/a_old.py"]


def test_select_and_ignore(write, check):
    def kinds_with(*arguments):
        return [kind for kind, _, _ in check(*arguments, ".").found]

    write("a.py", TWO_BUGS)
    assert kinds_with("--select", "discarded-move") == kinds_with("--ignore", "must-be-on-cpu") == ["discarded-move"]
    write("pyproject.toml", '[tool.drygpu]\nignore = ["discarded-move"]\n')
    assert kinds_with() == ["must-be-on-cpu"]
    assert kinds_with("--select", "discarded-move") == ["discarded-move"]


def test_a_comment_switches_off_one_kind_and_its_fix(write, check):
    code = TWO_BUGS.replace("()\n", "()  # drygpu: ignore[discarded-move]\n")
    path = write("a.py", code)
    assert check("a.py").found == [("must-be-on-cpu", "a.py", 3)]
    check("--fix", "a.py")
    assert path.read_text() == code.replace("x.numpy", "x.cpu().numpy")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_several_processes_find_the_same_and_a_mac_does_not_fork(platform, write, check, monkeypatch):
    monkeypatch.setattr(checker, "sys", types.SimpleNamespace(platform=platform))
    if platform == "darwin":
        monkeypatch.delattr(os, "fork")
    for number in range(4 * FILES_PER_BATCH):
        write(f"m{number}.py", "import torch\nx = torch.ones(3, device='cuda')\nx.numpy()\n" * (number % 9 == 0))
    write("broken.py", "def (")
    one, two = (check("--jobs", jobs, ".") for jobs in "12")
    assert one.out == two.out
    assert len(one.found) == 16


def test_it_imports_neither_torch_nor_libcst_and_runs_nothing(write, tmp_path):
    write("helper.py", "open('ran', 'w')\ndevice = 'cuda'\n")
    write("a.py", "import torch\nfrom helper import device\ntorch.ones(3, device=device).numpy()\n")
    code = "import sys, drygpu.cli; drygpu.cli.main(['check', 'a.py']); print({'torch', 'libcst'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "must-be-on-cpu" in done.stdout
    assert done.stdout.endswith("set()\n")
    assert not os.path.exists(tmp_path / "ran")


def test_every_kind_that_is_reported_has_a_page():
    assert {rule.kind for rule in all_rules()} | {"unreadable-file"} <= set(kinds())
