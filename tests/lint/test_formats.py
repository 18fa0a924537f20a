import json

from drygpu.findings import Finding, Location, Report
from drygpu.report import github, sarif

BUG = "import torch\nmask = torch.ones(3)\ntorch.ones(3).cuda() * mask\n"
AWKWARD = Finding(
    "unsupported",
    "unsupported",
    "100% [link](x) {0}\n::error::forged\x1b[31m",
    crash=Location("a,b:c é.py", 7),
)


def test_json_is_the_format_of_run(write, check):
    write("a.py", BUG)
    report = json.loads(check("a.py").out)
    assert (report["version"], report["outcome"]) == (1, "failed")
    finding = report["findings"][0]
    assert (finding["cause"], finding["crash"]) == ({"file": "a.py", "line": 2}, {"file": "a.py", "line": 3})


def test_sarif_puts_the_result_at_the_cause_and_describes_its_rule(write, check):
    write("my src/a.py", BUG)
    [run] = json.loads(check(".", format="sarif").out)["runs"]
    [result] = run["results"]
    rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
    assert rule["id"] == result["ruleId"] == "factory-without-device"
    assert rule["fullDescription"]["text"].endswith(".")
    assert rule["fullDescription"]["text"].split()[:5] == rule["help"]["text"].split("\n\n")[1].split()[:5]
    assert "## Fix" in rule["help"]["markdown"]
    place = {"artifactLocation": {"uri": "my%20src/a.py"}, "region": {"startLine": 2}}
    assert result["locations"] == [{"physicalLocation": place}]
    assert result["relatedLocations"][0]["physicalLocation"]["region"] == {"startLine": 3}


def test_github_annotates_the_cause(write, check):
    write("a.py", BUG)
    [line] = check("a.py", format="github").out.splitlines()
    assert line.startswith("::error file=a.py,line=2,title=drygpu%3A factory-without-device::torch.ones(3) is on")
    assert "%0AIt fails at a.py:3%0AFix: " in line


def test_the_user_s_text_stays_text():
    report = Report("unsupported", (AWKWARD,))
    assert github.render(report) == (
        "::warning file=a%2Cb%3Ac é.py,line=7,title=drygpu%3A unsupported"
        "::100%25 [link](x) {0}%0A::error::forged\\x1b[31m\n"
    )
    [result] = json.loads(sarif.render(report))["runs"][0]["results"]
    assert result["message"]["text"].startswith(r"100% \[link\](x) {{0}}")
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%2Cb%3Ac%20%C3%A9.py"
