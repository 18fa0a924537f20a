import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from drygpu.lint import fixer
from drygpu.lint.rule import ON_RANKS, PRELUDE, Faulty, all_rules

BUG = "import torch\nx = torch.ones(3).cuda()\nx.numpy()\n"
FIXED = BUG.replace("x.numpy", "x.cpu().numpy")
LIST = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = (
            nn.Linear(4, 4),  # first
            nn.Linear(4, 4),
        )
    def forward(self, x):
        return self.layers[1](x)
Net().cuda()(torch.ones(1, 4).cuda())
"""


def test_a_second_run_changes_nothing_and_the_mode_and_links_are_kept(write, check, tmp_path):
    path = write("real/a.py", BUG)
    path.chmod(0o750)
    os.symlink(path, tmp_path / "link.py")
    assert check("--fix", "link.py").status == 0
    first = path.stat()
    assert (path.read_text(), first.st_mode & 0o777) == (FIXED, 0o750)
    assert check("--fix", "link.py").status == 0
    assert path.stat().st_ino == first.st_ino
    assert (tmp_path / "link.py").is_symlink()


def test_diff_is_a_patch_and_changes_nothing(write, check, tmp_path):
    path = write("a.py", BUG.rstrip())
    result = check("--diff", "a.py", format="text")
    assert (result.status, path.read_text()) == (1, BUG.rstrip())
    subprocess.run(["git", "apply"], input=result.out, text=True, cwd=tmp_path, check=True)
    assert path.read_text() == FIXED.rstrip()


def test_a_fix_that_changes_checkpoint_keys_is_made_only_when_asked(write, check):
    path = write("a.py", LIST)
    [finding] = check("--fix", "a.py").findings
    assert "only with --change-keys" in finding["fix"]
    assert path.read_text() == LIST
    assert check("--fix", "--change-keys", "a.py").status == 0
    assert path.read_text() == LIST.replace("= (", "= nn.ModuleList((").replace("        )\n", "        ))\n")


def test_a_failed_write_leaves_the_file_whole_and_the_finding_standing(write, check, monkeypatch, tmp_path):
    def full(handle):
        raise OSError(28, "No space left on device")

    path = write("a.py", BUG)
    monkeypatch.setattr(fixer.os, "fsync", full)
    result = check("--fix", "a.py", format="text")
    assert result.status == 1
    assert "a.py was not fixed: No space left on device" in result.out
    assert (path.read_text(), os.listdir(tmp_path)) == (BUG, ["a.py"])


def test_a_file_that_is_only_imported_is_not_fixed(write, check):
    helper = write("helper.py", "def show(x):\n    print(x.detach().numpy())\n")
    write("a.py", "import torch\nfrom helper import show\nshow(torch.ones(3).cuda())\n")
    assert check("--fix", "a.py").found == [("must-be-on-cpu", "helper.py", 2)]
    assert "cpu" not in helper.read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("(3,)", "(3, device=x.device,)"),
        ("(\n        3,  # three\n    )", "(\n        3,  # three\n        device=x.device,\n    )"),
        ("(\n        3  # three\n    )", "(\n        3,  # three\n        device=x.device\n    )"),
    ],
)
def test_a_new_argument_follows_the_layout(before, after, write, check):
    code = "import torch\ndef f():\n    x = torch.ones(3).cuda()\n    return x + torch.ones{}\n"
    path = write("a.py", code.format(before))
    check("--fix", "a.py")
    assert path.read_text() == code.format(after)


@pytest.mark.parametrize("on_ranks", [False, True], ids=["one process", "two ranks"])
def test_every_rule_s_fixed_example_runs_clean_on_virtual_gpus(on_ranks, write, check, run):
    examples = [example for rule in all_rules() for example in rule.examples if isinstance(example, Faulty)]
    names = []
    for number, example in enumerate(examples):
        if example.fixed and example.on_ranks == on_ranks:
            names.append(f"example{number}")
            code = PRELUDE + ON_RANKS * on_ranks + textwrap.dedent(example.code).strip() + "\n"
            path = write(f"{names[-1]}.py", code)
            assert check("--fix", "--change-keys", path.name).found == []
            if len(names) > 1:  # they share one process, which joins its group once
                path.write_text(path.read_text().replace('dist.init_process_group("nccl")', "dist.barrier()"))
    result = run(f"import {', '.join(names)}", ranks=2 * on_ranks)
    assert (result.status, result.findings) == (0, []), result.stderr


def test_working_programs_print_the_same_after_every_fix(write, check, run):
    text = Path(__file__).with_name("working.txt").read_text()
    _, *parts = re.split(r"^=== (\w+): (\w+)\n", text, flags=re.MULTILINE)
    script = "import torch\n"
    for name, outcome, both in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        library, user = both.split("--- used by\n")
        before, after = (write(f"{name}_{when}.py", PRELUDE + library) for when in ("before", "after"))
        assert check(after.name).found, name
        check("--fix", "--change-keys", after.name)
        assert (after.read_text() != before.read_text()) == (outcome == "fixed"), name
        for path in before, after:
            script += f"from {path.stem} import *\ntorch.manual_seed(0)\nprint('===')\n{user}"
    result = run(script)
    outputs = result.stdout.split("===\n")[1:]
    assert (result.status, len(outputs)) == (0, len(parts) // 3 * 2), result.stderr
    assert all(outputs)
    assert outputs[::2] == outputs[1::2]
