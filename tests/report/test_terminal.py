"""The wording and layout of the terminal report are behaviour."""

import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drygpu.findings import Exercised, Finding, Location, Report
from drygpu.report import json as json_report
from drygpu.report import terminal


def test_layout(tmp_path):
    file = tmp_path / "train.py"
    file.write_text("heads = [Head()]\n" + "\n" * 8 + "    y = heads[0](x)\nmodel.cuda()\n")
    finding = Finding(
        "unregistered-module",
        "error",
        "heads[0] is on cpu but x is on cuda:1.",
        cause=Location(str(file), 1),
        crash=Location(str(file), 10),
        related=(Location(str(file), 11, "the model is moved here"), Location("gone.py", 3)),
        fix="Use nn.ModuleList.",
        ranks=(1, 2, 3, 5),
        detail="Model\n  heads  cpu",
    )
    report = Report("failed", (finding,), Exercised((0, 1), 6, 1), ("torch.compile ran eagerly.",))
    text = terminal.render(report, colour=False)
    assert text.replace(f"{tmp_path}/", "").splitlines() == [
        "error[unregistered-module] on ranks 1-3, 5: heads[0] is on cpu but x is on cuda:1.",
        "",
        "    Model",
        "      heads  cpu",
        "",
        "  cause: train.py:1",
        "     1 | heads = [Head()]",
        "  crash: train.py:10",
        "    10 | y = heads[0](x)",
        "  see: train.py:11  the model is moved here",
        "    11 | model.cuda()",
        "  see: gone.py:3",
        "  fix: Use nn.ModuleList.",
        "",
        "note: torch.compile ran eagerly.",
        "drygpu: failed (1 error): exercised GPUs 0, 1; 6 ranks; 1 collective",
    ]
    assert re.sub(r"\x1b\[[\d;]+m", "", terminal.render(report, colour=True)) == text


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.sampled_from("a é\x00\x07\x1b\r\n\t\x9b\u202e\u2028\udc80<[{%")))
def test_control_characters_stay_text(text):
    place = Location(text, 1, text)
    report = Report("failed", (Finding("kind", "error", text, place, fix=text, detail=text),), notes=(text,))
    assert terminal.render(report, colour=False).replace("\n", "").isprintable()
    assert json.loads(json_report.render(report).encode("ascii"))["findings"][0]["message"] == text


def test_a_source_line_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "a.py").write_text("x = '\x1b[2J'\n")
    finding = Finding("kind", "warning", "Words.", Location(str(tmp_path / "a.py"), 1))
    assert r"x = '\x1b[2J'" in terminal.render(Report("passed", (finding,)), colour=False)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "variables", "coloured"),
    [
        (Terminal(), {}, True),
        (Terminal(), {"NO_COLOR": "1"}, False),
        (Terminal(), {"TERM": "dumb"}, False),
        (io.StringIO(), {}, False),
        (io.StringIO(), {"FORCE_COLOR": "1"}, True),
    ],
)
def test_when_colour_is_used(monkeypatch, stream, variables, coloured):
    monkeypatch.setattr("os.environ", variables)
    assert terminal.use_colour(stream) is coloured
