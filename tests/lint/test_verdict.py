"""One program has one verdict, the checker says where it gave up, and its work grows with the findings."""

import itertools
import json
import sys

import pytest

MODEL = """
import torch
class Encoder(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.cuda())
"""
USER = "import torch\nfrom {} import Encoder\nEncoder(4, 2).cuda()(torch.ones(3, 4))\n"
SHOW = "import torch\nx = torch.ones(3).cuda()\ndef f0(x):\n    return x.numpy()\n"


@pytest.mark.parametrize(("model", "script"), [("a", "z"), ("z", "a"), ("trace", "z")])
def test_the_names_of_the_files_do_not_matter(model, script, write, check):
    write(f"{model}.py", MODEL)
    assert check(".").found == [("hardcoded-device", f"{model}.py", 4)]
    write(f"{script}.py", USER.format(model))
    assert check(".").found == []


@pytest.mark.parametrize("mover", ["a.py", "z.py"])
def test_what_one_script_does_to_a_shared_object_does_not_reach_another(mover, write, check):
    write("shared.py", "import torch\nnet = torch.nn.Linear(4, 2)\n")
    write(mover, "from shared import net\nnet.cuda()\n")
    write("m.py", "import torch\nfrom shared import net\nnet(torch.ones(1, 4))\n")
    assert check(".").found == []


def test_a_long_function_in_another_file_is_followed(write, check):
    write("helper.py", "def show(x):\n" + "    print(1)\n" * 400 + "    return x.numpy()\n")
    write("train.py", "import torch\nfrom helper import show\nshow(torch.ones(3, device='cuda'))\n")
    assert check(".").found == [("must-be-on-cpu", "helper.py", 402)]


def test_a_spent_budget_is_named_and_new_functions_are_still_followed(write, check):
    calls = "".join(f"def g{n}(x):\n    return g{n - 1}(g{n - 1}(g{n - 1}(x)))\n" for n in range(1, 11))
    write("a.py", f"{SHOW}def g0(x):\n    return x\n{calls}g10(x)\nf0(x)\n")
    result = check("a.py")
    assert result.found == [("must-be-on-cpu", "a.py", 4)]
    assert "after 20,000 statements" in json.loads(result.out)["notes"][0]


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        ("f20(x)", "calls more than 16 deep"),
        ("def unused():\n    f20(torch.ones(3, device='cuda'))", "only nearby helpers"),
        ("from broken import prepare\nprepare(x)", "broken.py was not followed"),
    ],
)
def test_the_other_limits_are_named(start, limit, write, check):
    write("broken.py", "def (")
    write("a.py", SHOW + "".join(f"def f{n}(x):\n    f{n - 1}(x)\n" for n in range(1, 21)) + start + "\n")
    note, _, last = check("a.py", format="text").out.splitlines()
    assert note.startswith("note: gave up at a.py:")
    assert limit in note
    assert last.endswith("; some code was not followed")


@pytest.mark.parametrize(
    "bug",
    [
        "x# = torch.ones(3)\nx#.cuda()\nprint(x#)",
        "torch.ones(3).cuda().numpy()",
        "torch.ones(3).cuda() + torch.ones(3)",
        "wrapped.field#",
        "model.head# = torch.nn.Linear(4, 4)",
        "if dist.get_rank() == 0:\n    dist.all_reduce(x)",
    ],
)
def test_twice_the_findings_take_twice_the_work(bug, write, check):
    def calls_for(count):
        head = "import torch\nimport torch.distributed as dist\nmodel = torch.nn.Linear(4, 4).cuda()\n"
        head += "wrapped = torch.nn.DataParallel(model)\n"
        write("a.py", head + "".join(bug.replace("#", str(number)) + "\n" for number in range(count)))
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            findings = check("a.py").findings
        finally:
            sys.setprofile(None)
        assert sum(1 + len(finding["related"]) for finding in findings) >= count
        return next(calls)

    calls_for(1)  # imports the rules
    few, more, most = map(calls_for, (30, 60, 120))
    assert most - more < 2.1 * (more - few)


def test_a_fault_of_the_checker_is_not_blamed_on_the_file(write, check, monkeypatch):
    monkeypatch.setattr("drygpu.lint.checker.walk_file", lambda *arguments: 1 / 0)
    write("a.py", "import torch\n")
    (finding,) = check("a.py").findings
    assert "drygpu itself failed" in finding["message"]
    assert finding["fix"].startswith("Report this bug")
