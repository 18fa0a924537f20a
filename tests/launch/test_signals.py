"""Signals, the terminal, and the promise that no process is left behind."""

import json
import os
import signal
import sys

import pexpect
import pytest

COUNTS_SIGNALS = """
    import signal, sys
    wanted = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)  # a handler could interrupt the print below
    print("ready", flush=True)
    while (number := signal.sigwait(wanted)) != signal.SIGTERM:
        print(number.name, flush=True)
    sys.exit(5)
"""
DEBUGGED = """
    import pdb, time
    answer = 6
    pdb.Pdb(nosigint=True).set_trace()
    print("sleep" + "ing")
    time.sleep(600)
"""
# Like torchrun's workers, the children have sessions of their own. One is an orphan, and ignores SIGTERM.
FAMILY = """
    import os, subprocess, sys
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.environ["PATH"]})
    orphan = subprocess.check_output(
        "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True, text=True
    )
    print(os.getpid(), worker.pid, orphan.strip())
    print(os.environ["DRYGPU_SETTINGS"], flush=True)
    sys.stdin.readline()
"""


@pytest.fixture(autouse=True)
def _default_signals():
    """Under `nohup pytest &` these are ignored, and the programs below would inherit that."""
    ignored = [
        each for each in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(each) == signal.SIG_IGN
    ]
    for number in ignored:
        signal.signal(number, lambda *_: None)  # a handler, unlike SIG_IGN, is not inherited
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the launcher", "to its group"])
def test_each_signal_reaches_the_program_once(here, send):
    here.write("train.py", COUNTS_SIGNALS)
    with here.start("run", "train.py") as run:
        assert run.stdout.readline() == "ready\n"
        send(run.pid, signal.SIGINT)
        assert run.stdout.readline() == "SIGINT\n"
        os.kill(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "SIGUSR1\n"
        os.kill(run.pid, signal.SIGTERM)
        assert (run.stdout.read(), run.wait()) == ("", 5)


def test_an_ignored_signal_stays_ignored(here):
    script = 'trap "" HUP; "$0" -m drygpu run sh -c \'kill -HUP $$ $PPID; echo survived\''
    assert here.call("sh", "-c", script, sys.executable).stdout == "survived\n"


def test_a_program_on_a_gpu_still_dies_of_control_c(here):
    here.write("train.py", "import torch\ndef unused(): pass\ntorch.ones(1).cuda()\nraise KeyboardInterrupt")
    assert here.drygpu("run", "train.py").returncode == -signal.SIGINT


def test_pdb_and_control_c_on_a_terminal(here):
    here.write("train.py", DEBUGGED)
    environment = here.environment | {"TERM": "xterm"}
    arguments = ["-m", "drygpu", "run", "train.py"]
    terminal = pexpect.spawn(sys.executable, arguments, cwd=here.folder, env=environment, encoding="utf-8", timeout=60)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p answer * 700")
    terminal.expect_exact("4200")
    terminal.sendline("c")
    terminal.expect_exact("sleeping")
    terminal.sendintr()
    rest = terminal.read()
    terminal.wait()
    assert rest.count("KeyboardInterrupt") == 1
    assert "drygpu: \x1b[1;31mfailed" in rest
    assert terminal.signalstatus == signal.SIGINT


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (lambda run, program: run.stdin.close(), 125),
        (lambda run, program: os.kill(program, signal.SIGKILL), 137),
        (lambda run, program: run.terminate(), 143),
        (lambda run, program: run.kill(), -signal.SIGKILL),
    ],
    ids=["program exits", "program killed", "launcher terminated", "launcher killed"],
)
def test_nothing_is_left_behind(here, eventually, alive, ending, status):
    here.write("train.py", FAMILY)
    with here.start("run", "train.py") as run:
        pids = list(map(int, run.stdout.readline().split()))
        folder = json.loads(run.stdout.readline())["folder"]
        assert all(map(alive, pids))
        assert os.stat(folder).st_mode & 0o777 == 0o700
        ending(run, pids[0])
        assert run.wait() == status
        assert eventually(lambda: not any(map(alive, pids)) and not os.path.exists(folder))


def test_timeout_ends_a_program_that_ignores_signals(here, alive):
    done = here.drygpu(
        "run", "--timeout", "1", "--report", "report.json", "sh", "-c", "trap '' TERM; echo $$; sleep 600"
    )
    assert (done.returncode, here.report()["outcome"]) == (124, "timed-out")
    assert not alive(int(done.stdout))
    assert [(finding["kind"], finding["cause"]) for finding in here.report()["findings"]] == [("timeout", None)]
