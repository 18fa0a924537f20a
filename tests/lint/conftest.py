import json
import textwrap
from dataclasses import dataclass

import pytest

from drygpu import cli


@dataclass
class Checked:
    status: int
    out: str
    err: str

    @property
    def findings(self):
        return json.loads(self.out)["findings"]

    @property
    def found(self):
        return [(finding["kind"], finding["cause"]["file"], finding["cause"]["line"]) for finding in self.findings]


@pytest.fixture
def write(tmp_path):
    """write(name, content): put a file into the folder that `check` runs in."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    return write_file


@pytest.fixture
def check(tmp_path, monkeypatch, capfdbinary):
    """check(*arguments, format="json"): call `drygpu check` in this process."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, format="json"):
        capfdbinary.readouterr()
        status = cli.main(["check", "--format", format, *arguments])
        out, err = capfdbinary.readouterr()
        return Checked(status, out.decode(errors="surrogateescape"), err.decode())

    return call
