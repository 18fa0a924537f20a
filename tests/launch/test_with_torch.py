"""Whole runs with real devices. Each process costs seconds, so each test checks several things."""

import os
import re
import signal
import sys

import psutil
import pytest

from drygpu import findings
from drygpu.demos import command as demos


def test_chdir_exec_and_os_exit_in_an_awkward_folder_of_another_environment(here, make_environment):
    python, _ = make_environment(borrow=True)
    here.write(
        "my project é/träin.py",
        """
        import os, sys
        import torch
        os.chdir("/")
        if len(sys.argv) == 1:
            torch.ones(1, device="cuda:0")
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        x = torch.ones(1, device="cuda:1")
        print(torch.cuda.device_count(), torch.cuda.get_device_name(), x.device, flush=True)
        os._exit(4)
        """,
    )
    flags = ["--gpus", "4", "--gpu-model", "t4", "--report", "résultat 1.json"]
    done = here.drygpu("run", *flags, python, "my project é/träin.py", env={"CUDA_VISIBLE_DEVICES": "3,1"})
    assert (done.returncode, done.stdout) == (4, "2 Tesla T4 cuda:1\n")
    assert here.report("résultat 1.json")["exercised"]["gpus"] == [1, 3]


def test_a_segmentation_fault_is_reported_with_its_line(here):
    here.write("café.py", re.search(r"```python\n(.*?)```", findings.explanation("crash-signal"), re.DOTALL)[1])
    done = here.drygpu("run", "--report", "report.json", "café.py")
    [finding] = here.report()["findings"]
    assert (done.returncode, finding["kind"]) == (128 + signal.SIGSEGV, "crash-signal")
    assert (finding["cause"], finding["crash"]) == (None, {"file": "café.py", "line": 7})


def test_a_caught_refusal_is_not_a_pass(run):
    done = run("""
        import torch
        from drygpu.machine import unsupported
        try:
            unsupported.refuse("a kernel of this test")
        except RuntimeError:
            print("went on")
    """)
    assert (done.status, done.stdout, done.report["outcome"]) == (125, "went on\n", "unsupported")
    assert done.stderr.splitlines()[-1].startswith("drygpu: not fully checked")


def test_timeout_shows_where_each_rank_stands(here):
    """The ranks load the stack dumper alone: with torch, the limit would have to outlast its import."""
    here.write(
        "train.py",
        """
        import os, threading, time
        from drygpu import settings; from drygpu.protocol import events, records
        from drygpu.machine.start import stack_dump
        def wait_for_data():
            threading.Event().wait()
        run = settings.Settings.from_environment()
        records.start(run)
        stack_dump.install(run)
        rank = 2 * bool(os.fork()) + bool(os.fork())
        records.set_rank(rank)
        records.write(events.UsedGpu(0))
        print("buffered")
        if rank == 0:
            wait_for_data()
        time.sleep(600)
        """,
    )
    done = here.drygpu("run", "--timeout", "4", "--report", "report.json", "train.py")
    [finding] = here.report()["findings"]
    assert (done.returncode, done.stdout, finding["ranks"]) == (124, "buffered\n" * 4, [0, 1, 2, 3])
    assert finding["related"] == [
        {"file": "train.py", "line": 5, "note": "rank 0 stood here"},
        {"file": "train.py", "line": 15, "note": "ranks 1-3 stood here"},
    ]
    assert "train.py:14 in <module>\n  train.py:5 in wait_for_data\n" in finding["detail"]


def test_torchrun_spans_nodes_on_loopback_and_a_killed_launcher_leaves_no_rank(here, eventually, alive):
    here.write(
        "train.py",
        """
        import os, time
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        x = torch.ones(1, device="cuda:0")
        dist.all_reduce(x)
        os.write(1, f"{dist.get_rank()} {x.item():g} {torch.cuda.device_count()} {os.getpid()}\\n".encode())
        time.sleep(600)
        """,
    )
    with here.start("run", "--nodes", "2", "--gpus", "1", "-m", "torch.distributed.run", "train.py") as run:
        rows = sorted(run.stdout.readline().split() for _ in range(2))
        family = psutil.Process(run.pid).children(recursive=True)
        sockets = [connection for process in family for connection in process.net_connections("tcp")]
        os.killpg(run.pid, signal.SIGKILL)
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1"}
    assert [row[:3] for row in rows] == [["0", "2", "1"], ["1", "2", "1"]]
    assert eventually(lambda: not any(alive(int(row[3])) for row in rows))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_rank_is_a_failure_and_not_a_hang(here, number):
    here.write(
        "train.py",
        f"""
        import os
        import torch, torch.distributed as dist
        def work(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", init_method=f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), {int(number)})
            dist.barrier()
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """,
    )
    done = here.drygpu("run", "--report", "report.json", "train.py")
    assert (done.returncode, here.report()["outcome"]) == (1, "failed")
    assert {finding["kind"] for finding in here.report()["findings"]} == (
        {"crash-signal"} if number == signal.SIGKILL else set()
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [("ensemble", "unregistered-module"), ("replicas", "hardcoded-device"), ("hang", "collective-on-some-ranks")],
)
def test_demo(here, name, kind):
    done = here.drygpu("demo", *([] if name == demos.DEFAULT else [name]))
    assert done.returncode == 0
    assert f"error[{kind}]" in done.stderr
    assert "The fix:" in done.stdout
    assert done.stderr.count("Traceback") == (0 if name == "hang" else 1 + (name == "replicas"))
    assert done.stderr.splitlines()[-1].startswith("drygpu: passed: exercised GPU")


def test_doctor(here):
    done = here.drygpu("doctor")
    assert done.returncode == 0, done.stdout
    assert "ok    run" in done.stdout
    assert "ok    distributed" in done.stdout
    assert sys.executable in done.stdout
