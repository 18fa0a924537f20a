"""Whole programs. In bugs/, `# kind:` is the expected kind and `# cause` marks each line that is a fair answer.

The marks are model-labelled. `# after:` names the public report that a bug was written after.
"""

import copy
import re
import sys
from pathlib import Path

import pytest

from drygpu.diagnose import diagnose
from drygpu.findings import kinds
from drygpu.protocol.events import Failed
from drygpu.protocol.records import of
from drygpu.protocol.site import Site

HERE = Path(__file__).parent
BUGS = sorted([*HERE.glob("bugs/*.py"), *HERE.glob("bugs/*/main.py")])
HEALTHY = sorted(HERE.glob("healthy/*.py"))
ORDINARY = sorted(HERE.glob("ordinary/*.py"))
NEED_COLUMNS = ["predictions_joined_then_numpy"]  # two like calls on one line, and only one is on the way to the cause


def name(script):
    return script.parent.name if script.stem == "main" else script.stem


def marked(script):
    files = script.parent.glob("*.py") if script.stem == "main" else [script]
    lines = ((file, *numbered) for file in files for numbered in enumerate(file.read_text().splitlines(), start=1))
    return {(str(file), number) for file, number, line in lines if line.endswith("# cause")}


@pytest.mark.parametrize("script", BUGS, ids=name)
def test_the_cause_is_named(outcomes, script):
    (finding,) = outcomes[script].findings
    assert finding.kind == re.search(r"^# kind: (\S+)", script.read_text(), re.M)[1]
    assert finding.kind in kinds()
    if sys.version_info >= (3, 11) or name(script) not in NEED_COLUMNS:
        assert (finding.cause.file, finding.cause.line) in marked(script)
    assert finding.fix
    assert (finding.severity == "error") == ("Traceback" in outcomes[script].output or outcomes[script].status != 0)


@pytest.mark.parametrize("script", HEALTHY, ids=name)
def test_a_healthy_program_has_no_finding(outcomes, script):
    assert outcomes[script].status == 0, outcomes[script].output
    assert outcomes[script].findings == []


@pytest.mark.parametrize("script", ORDINARY, ids=name)
def test_a_bug_that_is_not_about_devices_has_no_finding(outcomes, script):
    assert outcomes[script].status == 1
    assert outcomes[script].findings == []


def _without_sources(record):
    getattr(getattr(record.event, "snapshot", record.event), "sources", {}).clear()
    return record


def test_without_source_no_rule_breaks_and_history_still_answers(outcomes):
    answers = {}
    for script in BUGS:
        records = [_without_sources(record) for record in copy.deepcopy(outcomes[script].records)]
        answers[name(script)] = diagnose(records)
    assert not [finding for findings in answers.values() for finding in findings if finding.kind == "not-checked"]
    (finding,) = answers["heads_in_plain_dict"]
    assert (finding.kind, finding.cause) == ("unregistered-module", _found(outcomes, "heads_in_plain_dict").cause)


def test_without_columns_the_causes_are_still_named(outcomes):
    """Python 3.10 gives a line, and no expression on it."""
    missed = []
    for script in BUGS:
        records = copy.deepcopy(outcomes[script].records)
        for record in of(Failed, records):
            for error in record.event.snapshot.errors:
                error.frames[:] = [frame._replace(site=Site(frame.site.file, frame.line)) for frame in error.frames]
            for thing in record.event.snapshot.things:
                thing.origin = thing.origin and Site(*thing.origin[:2])
        causes = [(finding.cause.file, finding.cause.line) for finding in diagnose(records) if finding.cause]
        if not marked(script).intersection(causes):
            missed.append(name(script))
    assert missed == NEED_COLUMNS


def _found(outcomes, wanted):
    return next(outcomes[script].findings[0] for script in BUGS if name(script) == wanted)


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("heads_in_plain_dict", "`self.heads['age']` is on cpu but meets `x` on cuda:0. A plain dict hides it"),
        ("void_label_not_ignored", "The label 255 reaches `aten::nll_loss2d_forward`, which has 3 classes (0 to 2)."),
        ("narrowed_then_second_gpu", "The program asks for cuda:1, but this process sees only cuda:0."),
        ("hidden_state_split_by_layer", "Argument 2 has shape [2, 8, 6]"),
    ],
)
def test_the_message_says_what_is_where(outcomes, bug, words):
    assert words in _found(outcomes, bug).message


def test_out_of_memory_lists_the_lines_that_hold_the_most(outcomes):
    finding = _found(outcomes, "features_cached_on_the_gpu")
    assert finding.detail.splitlines()[1].endswith(f"features_cached_on_the_gpu.py:{finding.cause.line}")


def test_a_split_model_is_drawn_with_like_parts_folded(outcomes):
    assert _found(outcomes, "one_block_of_many_replaced").detail.splitlines() == [
        "model: Sequential",
        "|- 0 to 4 (5 alike): Sequential  cuda:0",
        "|- 5: Sequential",
        "|  |- 0: Linear                  cpu",
        "|  `- 1: LayerNorm               cuda:0",
        "`- 6, 7: Sequential              cuda:0",
    ]


def test_odd_objects_do_not_spoil_the_snapshot(outcomes):
    records = outcomes[HERE / "healthy" / "snapshot_runs_none_of_the_programs_code.py"].records
    (failure,) = of(Failed, records)
    assert {"Touchy", "Lazy", "LazyLinear"} <= {thing.type for thing in failure.event.snapshot.things}
