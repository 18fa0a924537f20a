import subprocess
import sys
import textwrap

from drygpu.launch import host_memory
from drygpu.settings import Settings


def test_a_run_that_fills_the_host_is_ended_and_told_of_the_flag(plain_environment):
    launcher = """
        import sys
        from drygpu import cli
        from drygpu.launch import host_memory
        left = iter([9 << 30, 6 << 30, 3 << 30])
        host_memory._machine = lambda: (next(left), 16 << 30)
        host_memory._control_groups = tuple
        host_memory._resident = lambda process: 13 << 30
        sys.exit(cli.main(["run", "sleep", "600"]))
    """
    command = [sys.executable, "-c", textwrap.dedent(launcher)]
    done = subprocess.run(command, env=plain_environment, capture_output=True, text=True)
    assert done.returncode == 125
    assert "3.0 GiB is left" in done.stderr and "Add --shapes-only" in done.stderr


def test_a_small_run_on_a_full_machine_is_left_alone(monkeypatch):
    monkeypatch.setattr(host_memory, "_machine", lambda: (1 << 20, 16 << 30))
    monkeypatch.setattr(host_memory, "_resident", lambda process: 1 << 30)
    assert host_memory.HostMemory(Settings(), lambda: [None]).shortage() is None


def test_a_control_group_counts_its_cached_files_as_room(tmp_path):
    for name, text in {
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": "active_file 5\ninactive_file 20",
    }.items():
        (tmp_path / name).write_text(text)
    assert host_memory._room((tmp_path, "memory.max", "memory.current", "")) == (125, 1000)
