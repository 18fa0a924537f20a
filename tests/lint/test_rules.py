"""Each rule's own examples, discovered."""

import textwrap

import pytest

from drygpu.lint.rule import ON_RANKS, PRELUDE, Clean, Faulty, all_rules


def examples(kind, only=lambda example: True):
    return [
        pytest.param(rule, example, id=f"{rule.kind}-{number}")
        for rule in all_rules()
        for number, example in enumerate(rule.examples)
        if isinstance(example, kind) and only(example)
    ]


def program(example):
    return PRELUDE + ON_RANKS * example.on_ranks + textwrap.dedent(example.code).strip() + "\n"


@pytest.mark.parametrize(("rule", "example"), examples(Faulty))
def test_a_faulty_example_gives_its_finding_and_no_other(rule, example, write, check):
    code = program(example)
    write("train.py", code)
    [line] = [number for number, text in enumerate(code.splitlines(), 1) if text.endswith("# <-")]
    result = check("train.py")
    assert result.found == [(rule.kind, "train.py", line)]
    assert result.findings[0]["fix"]


@pytest.mark.parametrize(("rule", "example"), examples(Clean))
def test_a_clean_example_gives_nothing(rule, example, write, check):
    write("train.py", program(example))
    assert check("train.py").found == []


@pytest.mark.parametrize(("rule", "example"), examples(Faulty, lambda example: example.fixed))
def test_a_fix_mends_the_finding_and_keeps_the_comment(rule, example, write, check):
    path = write("train.py", program(example))
    assert check("--fix", "--change-keys", "train.py").found == []
    assert example.fixed in path.read_text()
    assert "  # <-\n" in path.read_text()


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.kind)
def test_a_rule_has_both_sorts_of_example_and_a_file_named_after_it(rule):
    assert {type(example) for example in rule.examples} == {Faulty, Clean}
    assert rule.__module__.endswith("." + rule.kind.replace("-", "_"))


@pytest.mark.parametrize(("rule", "example"), examples(Faulty))
def test_neither_the_length_of_a_file_nor_its_comments_change_the_verdict(rule, example, write, check):
    comment = "  # requires_grad, set_epoch(), set_device(), __main__, torch.save()" + "\n" * 200
    write("train.py", program(example).replace("\n", comment))
    assert [kind for kind, _, _ in check("train.py").found] == [rule.kind]
