import pytest

from drygpu import config
from drygpu.findings import Finding, Location

SOURCE = """\
a = f(
    1,  # drygpu: ignore[stream-race, discarded-move]
)
# drygpu: ignore
b = 2
c = "# drygpu: ignore"
d = 4  # noqa  # drygpu: ignore[unsupported]
"""


@pytest.mark.parametrize(
    ("line", "kind", "severity", "kept"),
    [
        (1, "discarded-move", "error", False),
        (3, "stream-race", "warning", False),
        (1, "move-to-none", "error", True),
        (5, "move-to-none", "error", False),
        (6, "move-to-none", "error", True),
        (5, "unsupported", "unsupported", True),
        (7, "unsupported", "unsupported", False),
    ],
)
def test_a_comment_covers_its_statement(line, kind, severity, kept, write):
    finding = Finding(kind, severity, "", Location(str(write("a.py", SOURCE)), line))
    assert config.Config().keep([finding]) == [finding] * kept


def test_select_does_not_hide_what_could_not_be_checked():
    findings = [Finding("unsupported", "unsupported", ""), Finding("timeout", "error", "")]
    assert config.Config(select=frozenset({"discarded-move"})).keep(findings) == findings[:1]


def test_the_nearest_table_counts(write):
    write("pyproject.toml", '[tool.drygpu]\nignore = ["unsupported"]\n')
    inner = write("a/pyproject.toml", '[project]\ndependencies = ["drygpu"]\n')
    assert config.load(inner.parent).ignore == {"unsupported"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ignores = []", "no option 'ignores'. The options are: select, ignore, exclude"),
        ('ignore = "unsupported"', "must be a list of strings"),
        ('ignore = ["unsuported"]', "Did you mean 'unsupported'"),
        ("select = []", "nothing would be reported"),
        ("select = [", "not valid TOML"),
    ],
)
def test_a_wrong_table_is_explained(table, message, write, tmp_path):
    write("pyproject.toml", f"[tool.drygpu]\n{table}\n")
    with pytest.raises(config.ConfigError, match=message):
        config.load(tmp_path)
