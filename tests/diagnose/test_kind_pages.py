"""The example on each of the diagnosis's pages yields that kind, and its fix yields nothing."""

import re
from pathlib import Path

import pytest

import drygpu.diagnose
from drygpu.findings import explanation, kinds

FOLDER = Path(drygpu.diagnose.__file__).parent
SOURCE = "".join(file.read_text() for part in ("errors", "silent", "misplaced") for file in FOLDER.glob(f"{part}/*.py"))
KINDS = [
    kind
    for kind in kinds()
    if f'"{kind}"' in SOURCE and kind != "unsupported" and "init_process_group" not in explanation(kind)
]


@pytest.fixture(scope="module")
def outcomes(run_all, tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("pages"), {}
    for kind in KINDS:
        for part, code in zip(("bug", "fix"), re.findall(r"```python\n(.*?)```", explanation(kind), re.S), strict=True):
            scripts[kind, part] = folder / f"{kind}-{part}.py"
            scripts[kind, part].write_text(code)
    results = run_all(list(scripts.values()))
    return {key: results[script] for key, script in scripts.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_page(outcomes, kind):
    (finding,) = outcomes[kind, "bug"].findings
    assert finding.kind == kind
    assert (finding.cause is None) == (kind == "device-mismatch")
    assert outcomes[kind, "fix"].status == 0, outcomes[kind, "fix"].output
    assert outcomes[kind, "fix"].findings == []
