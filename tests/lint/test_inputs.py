"""Files as people really save them, and files that cannot be checked."""

import codecs
import json
import os

import pytest

from drygpu.lint.source import MAX_CODE_BYTES

BUG = "import torch\n\nif True:\n    é = torch.ones(3).cuda()  # café\n    print('ü', é.numpy())  # kept\n"
FIXED = BUG.replace("é.numpy", "é.cpu().numpy")
FORMS = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "declared encoding": lambda text: (
        text.replace("torch\n\n", "torch\n", 1).join(("# coding: latin-1\n", "")).encode("latin-1")
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_a_file_changes_neither_the_finding_nor_anything_that_a_fix_leaves(form, write, check):
    path = write("données d'été/train.py", form(BUG))
    assert check(".").found == [("must-be-on-cpu", "données d'été/train.py", 5)]
    assert check("--fix", ".").status == 0
    assert path.read_bytes() == form(FIXED)


@pytest.mark.parametrize(
    ("content", "line", "reason"),
    [
        (b"import os\n\ndef f(:\n", 3, "invalid syntax"),
        (b"import torch\n\n\nx = 'caf\xe9'\n", 4, "not valid utf-8"),
        (b"# coding: klingon\n", 1, "unknown encoding"),
        ("x = 1\n".encode("utf-16"), 1, "save it as UTF-8"),
        (b"x = 1\n\0\n", None, "null bytes"),
        (b"#" * (MAX_CODE_BYTES + 1), 1, "larger than 2 MiB"),
        (b"import torch\nx = " + b"(" * 500 + b")" * 500, 2, "too many nested"),
        (b"import torch\nx = " + b"1 + " * 900 + b"1", 1, "nested too deeply"),
    ],
    ids=["syntax", "bytes", "encoding", "utf-16", "null", "size", "brackets", "depth"],
)
def test_a_file_that_cannot_be_checked_is_named_and_the_rest_are_checked(content, line, reason, write, check):
    write("a.py", content)
    write("b.py", BUG)
    result = check(".")
    bug, refusal = result.findings
    assert (result.status, bug["kind"], refusal["kind"]) == (1, "must-be-on-cpu", "unreadable-file")
    assert reason in refusal["message"]
    assert refusal["cause"]["file"] == "a.py"
    assert line in (None, refusal["cause"]["line"])


def test_a_pipe_and_a_loop_of_links_do_not_hang(check, tmp_path, request):
    os.mkfifo(tmp_path / "pipe.py")
    os.symlink(tmp_path, tmp_path / "loop")
    for name in ("pipe.py", "loop"):  # pytest keeps its folders, and other programs that walk them might hang
        request.addfinalizer((tmp_path / name).unlink)
    assert check(".").found == [("unreadable-file", "pipe.py", 1)]


def test_code_that_would_take_forever_to_follow_is_not_followed_forever(write, check):
    calls = "".join(f"f{n} = lambda x: f{n - 1}(x) + f{n - 1}(x) + f{n - 1}(x) + f{n - 1}(x)\n" for n in range(1, 40))
    layers = "".join(f"m{n} = torch.nn.Sequential(m{n - 1}, m{n - 1})\n" for n in range(1, 40))
    cycle = "a = []; a.append(a); b = []; b.append(b); c = a if x else b\n"
    write(
        "a.py", f"import torch\nx = torch.ones(1).cuda()\nm0 = torch.nn.ReLU()\n{calls}{layers}f39(x), m39(x)\n{cycle}"
    )
    write(
        "b.py",
        "from b import Loop as Base\nfrom a import *\nimport torch\nclass Loop(Base):\n    def f(self): self.f()\n",
    )
    assert check(".").found == []


CELLS = [
    ("markdown", ["# Training\n", 'With "source": quotes']),
    (
        "code",
        ["!pip install torch \\\n", "  numpy\n", "%matplotlib inline\n", "import torch\n", "files = !ls\n", "torch?"],
    ),
    ("code", ["%%bash\n", "echo (((("]),
    (
        "code",
        ["%%time\n", "n = (7\n", "     % 2)\n", "for _ in range(n):\n", "    !echo é\n", "x = torch.ones(3).cuda()"],
    ),
    ("code", ["%time x.numpy()\n", "x.numpy()  # drygpu: ignore"]),
]


def notebook(cells):
    listed = [{"cell_type": kind, "metadata": {}, "source": source} for kind, source in cells]
    return json.dumps({"cells": listed, "metadata": {}, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"


def test_a_notebook_is_checked_across_its_cells_and_fixed_in_place(write, check):
    text = notebook(CELLS)
    path = write("a.ipynb", text.encode())
    [finding] = check("a.ipynb").findings
    assert finding["cause"]["note"] == "cell 5, line 1"
    assert "%time x.numpy()" in text.splitlines()[finding["cause"]["line"] - 1]
    assert check("--fix", "a.ipynb").status == 0
    assert path.read_text() == text.replace("%time x.numpy()", "%time x.cpu().numpy()")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a notebook"),
        (notebook([("code", "x = 1"), ("code", "\ny = = 2")]), "cell 2, line 2"),
    ],
    ids=["json", "shape", "syntax"],
)
def test_a_broken_notebook_is_named(text, reason, write, check):
    write("a.ipynb", text.encode())
    assert reason in check("a.ipynb").findings[0]["message"]


def test_the_case_of_a_suffix_does_not_matter(write, check):
    write("A.IPYNB", notebook(CELLS).encode())
    write("B.PY", BUG)
    assert [kind for kind, _, _ in check(".").found] == ["must-be-on-cpu"] * 2
