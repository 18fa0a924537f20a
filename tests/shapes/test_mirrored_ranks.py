import pytest

from drygpu.protocol.shapes import live_nodes, live_ranks
from drygpu.settings import Settings


def test_three_ranks_stand_for_a_thousand_and_still_hang(shapes):
    result = shapes("ranks", "--gpus", "8", "--nodes", "128", ranks=8)
    assert result.stdout.count("finished") == 3, result.story
    assert [(each["kind"], each["cause"]["line"]) for each in result.findings] == [
        ("collective-on-some-ranks", result.line("cause"))
    ]
    assert "ranks 0, 1, 1023 of 1024 ran" in result.stderr.splitlines()[-1]
    assert [(gpu["rank"], gpu["gpu"]) for gpu in result.report["memory"]] == [(0, 0), (1, 1), (1023, 7)]


def test_a_pipeline_gets_a_rank_for_each_stage(shapes):
    result = shapes("pipeline", "--gpus", "8", "--nodes", "3", ranks=8)
    assert (result.status, result.report["shapes_only"]["live_ranks"]) == (0, [0, 8, 16]), result.story
    assert "stage 1 finished" in result.stdout


def test_what_the_chosen_ranks_cannot_answer_is_unsupported(shapes):
    result = shapes("pipeline", "--gpus", "8", "--nodes", "3", "--live-ranks", "0", ranks=8)
    assert result.report["outcome"] == "unsupported", result.story
    assert [each["fix"] for each in result.findings] == ["Run it too: --live-ranks 0,8"]


@pytest.mark.parametrize(
    ("size", "nodes", "given", "ranks", "started"),
    [
        (4, 2, (), (0, 1, 2, 3), (0, 1)),
        (8, 1, (), (0, 1, 7), (0,)),
        (16, 16, (), (0, 15), (0, 15)),
        (64, 8, (0, 20, 99), (0, 20), (0, 2)),
    ],
)
def test_the_choice_of_ranks_and_nodes(size, nodes, given, ranks, started):
    settings = Settings(gpus=8, nodes=nodes, shapes_only=True, live_ranks=given)
    assert (live_ranks(settings, size, nodes), live_nodes(settings)) == (ranks, started)
