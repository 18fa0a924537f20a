"""The arbiter goes on serving the ranks while a finding is worked out."""

import tempfile

from drygpu.diagnose import jobs
from drygpu.launch.arbiter.lateness import Overdue
from drygpu.launch.arbiter.server import Arbiter


def test_no_diagnosis_runs_under_the_lock(monkeypatch):
    was_free = []

    def look(*evidence):
        if free := arbiter._lock.acquire(timeout=5):
            arbiter._lock.release()
        was_free.append(free)
        return []

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Arbiter(folder) as arbiter:
        monkeypatch.setattr(jobs, "findings", look)
        monkeypatch.setattr(arbiter._jobs, "take", lambda: (["a hang"], []))
        monkeypatch.setattr(arbiter._jobs.lateness, "take", lambda: [Overdue(1, 0, "barrier", (), 2.0, look)])
        assert [each.kind for each in arbiter.findings()] == ["nccl-timeout"]
    assert was_free == [True, True]
