"""The verdict comes from every process and thread of a run, whatever the top command's status says."""

import random
import re
import sys

import pytest

from drygpu import findings

# What a process with torch records, without the seconds that importing torch takes.
PRETENDS = """
import os, signal, subprocess, sys, time
from drygpu.machine.start import lifetime
from drygpu.protocol import events, records
from drygpu.settings import Settings
records.start(Settings.from_environment())
lifetime.watch()
records.write(events.UsedGpu(0))
"""
WORKERS = {
    "good.py": "",
    "exits.py": "sys.exit(3)",
    "killed.py": "os.kill(os.getpid(), signal.SIGKILL)",
    "terminates.py": "os.kill(os.getpid(), signal.SIGTERM)",
    "aborts.py": "os.abort()",
    "serves.py": "open('ready', 'w').close(); time.sleep(600)",
    "slow.py": "time.sleep(2.5); open('finished', 'w').close()",
    "full.py": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)); records.write_note('lost')",
}
AWAIT = "until [ -e ready ]; do sleep 0.05; done"
START = "import os, subprocess, sys, time; command = lambda name: [sys.executable, name]\n"
SERVER = START + "child = subprocess.Popen(command('serves.py'), start_new_session=True)\n"
SERVER += "while not os.path.exists('ready'): time.sleep(0.05)\n"
CATCHES = START + "try: subprocess.run(command('exits.py'), check=True)\nexcept subprocess.CalledProcessError: "

PASSED, FAILED = (0, "passed", []), (1, "failed", [("unnoticed-failure", "error")])
CRASHED = (1, "failed", [("crash-signal", "error")])
SCRIPTS = {
    "behind a pipe": ("py exits.py | cat", FAILED),
    "without set -e": ("py exits.py; py good.py", FAILED),
    "killed": ("py killed.py; true", CRASHED),
    "aborted": ("py aborts.py | cat", CRASHED),
    "terminated by itself": ("py terminates.py; true", FAILED),
    "terminated by the script": (f'"$0" serves.py & {AWAIT}; kill $!; wait; true', PASSED),
    "terminated by its parent": (SERVER + "child.terminate(); child.wait()", PASSED),
    "killed by its parent": (SERVER + "os.killpg(child.pid, 9); child.wait()", PASSED),
    "not checked by its parent": (START + "subprocess.run(command('exits.py'))", FAILED),
    "caught by its parent": (CATCHES + "pass", (0, "passed", [("unnoticed-failure", "warning")])),
    "raised by a parent behind a pipe": (CATCHES + "raise", FAILED),
    "in a fresh environment": (START + "subprocess.run(command('exits.py'), env={})", FAILED),
    "after os.environ is cleared": (START + "os.environ.clear(); subprocess.run(command('exits.py'))", FAILED),
    "failing in the background": ("py good.py; (sleep 2; py exits.py) &", FAILED),
    "with a server left running": ('py good.py; "$0" -c "import time; time.sleep(600)" &', PASSED),
    "with a monitor left running": ("py good.py; while true; do sleep 0.5; done &", PASSED),
    "with a record lost": ("py full.py", (125, "unchecked", [("not-checked", "unsupported")])),
}


def verdict(here, done):
    report = here.report()
    return done.returncode, report["outcome"], [(each["kind"], each["severity"]) for each in report["findings"]]


def run_script(here, script):
    for name, source in WORKERS.items():
        here.write(name, PRETENDS + source)
    if script.startswith("import"):
        here.write("parent.py", script)
        script = "py parent.py | cat"
    return here.drygpu("run", "--report", "report.json", "sh", "-c", f'py() {{ "$0" "$@"; }}; {script}', sys.executable)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_worker(here, name):
    script, expected = SCRIPTS[name]
    done = run_script(here, script)
    assert verdict(here, done) == expected, done.stderr


def test_every_process_uses_the_launchers_cache_and_flags(here):
    locate = "from drygpu.machine.start import build; print(build.ending().locate())"
    script = f"""
        import os, subprocess, sys
        command = [sys.executable, "-c", {locate!r}]
        subprocess.run(command, cwd="/", env=os.environ | dict(HOME="/nowhere", XDG_CACHE_HOME="/nowhere"))
        subprocess.run(command, env={{}})
        os.environ.clear()
        subprocess.run(command)
        exec(command[2])
    """
    here.environment |= {"DRYGPU_CACHE": "relative cache", "DRYGPU_CXXFLAGS": "-DOWN"}
    expected = here.call(sys.executable, "-c", locate).stdout
    assert expected.startswith(str(here.folder / "relative cache"))
    assert (
        here.drygpu("run", "sh", "-c", '"$0" "$1"', sys.executable, here.write("job.py", script)).stdout == expected * 4
    )


def test_sigkill_comes_with_the_hint_about_memory(here):
    assert "the host ran out of memory" in run_script(here, "py killed.py | cat").stderr


def test_training_in_the_background_is_waited_for(here):
    done = run_script(here, '"$0" slow.py &')
    assert (verdict(here, done), (here.folder / "finished").exists()) == (PASSED, True)
    assert re.search(r"^drygpu: waiting for `python\S* slow.py`", done.stderr, re.MULTILINE)


# ---- With torch

HEADER = """\
import multiprocessing, os, signal, subprocess, sys, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import torch
fork = multiprocessing.get_context("fork")
def work(width=2):
    torch.nn.Linear(2, 2).cuda()(torch.ones(width, device="cuda"))
def misplace(*_):
    torch.nn.Linear(2, 2).cuda()(torch.ones(2))
"""
PROGRAMS = {
    "a task that nobody asks": ("fork.Pool(1).apply_async(work, (3,)).wait()", FAILED),
    "a task of a thread that nobody asks": ("ThreadPoolExecutor().submit(work, 3)", FAILED),
    "ends that were asked for or caught": (
        """
with fork.Pool(1) as pool:
    pool.apply(work)
try:
    torch.multiprocessing.start_processes(misplace, start_method="fork")
except Exception:
    pass
assert ThreadPoolExecutor().submit(work, 3).exception()
assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
""",
        (0, "passed", [("factory-without-device", "warning")]),
    ),
    "a thread that never used a GPU": (
        "work(); threading.Thread(target=lambda: 1 / 0).start()",
        (0, "passed", [("unnoticed-failure", "warning")]),
    ),
    "an observer that breaks": (
        "from drygpu.machine.observe import history; history.of = None; work()",
        (125, "unchecked", [("not-checked", "unsupported")] * 3),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(here, name):
    source, (status, outcome, kinds) = PROGRAMS[name]
    done = here.drygpu("run", "--report", "report.json", here.write("train.py", HEADER + source))
    got = verdict(here, done)
    assert (*got[:2], set(got[2])) == (status, outcome, set(kinds)), done.stderr


def test_a_restart_that_succeeds_is_no_failure(here):
    here.write("train.py", HEADER + "(misplace if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' else work)()")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
    done = here.drygpu("run", "--report", "report.json", *torchrun, "train.py")
    assert verdict(here, done) == PASSED, done.stderr
    assert "torchrun restarted" in done.stderr


@pytest.mark.parametrize(("kind", "status"), [("not-checked", 125), ("unnoticed-failure", 1)])
def test_the_examples_of_a_page(here, kind, status):
    bug, fix = re.findall(r"```python\n(.*?)```", findings.explanation(kind), re.DOTALL)
    done = here.drygpu("run", "--report", "report.json", here.write("bug.py", bug))
    assert (done.returncode, [each["kind"] for each in here.report()["findings"]]) == (status, [kind])
    assert verdict(here, here.drygpu("run", "--report", "report.json", here.write("fix.py", fix))) == PASSED


# A node is a way of starting its children, or a leaf: "work" or a fault. Only leaves use a GPU.
TREE = """\
import ast, multiprocessing, os, shlex, signal, subprocess, sys, threading

def leaf(what):
    import torch
    layer = torch.nn.Linear(2, 2).cuda()
    layer(torch.ones(3 if what == "shape" else 2, device="cpu" if what == "device" else "cuda"))
    if what == "exit":
        os._exit(7)
    if what.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, what))

def start(how, child):
    command = shlex.join([sys.executable, __file__, repr(child)])
    if how in ("fork", "spawn"):
        worker = multiprocessing.get_context(how).Process(target=run, args=(child,))
    elif how == "thread":
        worker = threading.Thread(target=run, args=(child,))
    else:
        endings = {"shell": "; true", "pipe": " | cat", "background": " &"}
        return subprocess.run(command + endings[how], shell=True)
    worker.start()
    worker.join()

def run(node):
    if isinstance(node, str):
        return leaf(node)
    for how, child in node:
        start(how, child)

if __name__ == "__main__":
    run(ast.literal_eval(sys.argv[1]))
"""
WAYS = ["shell", "pipe", "fork", "spawn", "background", "thread"]
FAULTS = [None, "shape", "SIGKILL", None, "device", "exit", None, "SIGSEGV", "SIGTERM"]


def draw(chance, leaves, depth):
    if len(leaves) == 1 and (not depth or chance.random() < 0.3):
        return leaves[0]
    parts = [leaves] if depth and chance.random() < 0.6 else [[leaf] for leaf in leaves]
    children = [(chance.choice(WAYS), draw(chance, part, max(depth - 1, 0))) for part in parts]
    return sorted(children, key=lambda child: child[0] == "thread")  # a fork after a thread's work could not use CUDA


@pytest.mark.parametrize("seed", range(len(FAULTS)))
def test_a_random_tree_of_processes_with_one_fault_or_none(here, seed):
    chance, fault = random.Random(seed), FAULTS[seed]
    leaves = chance.sample([fault or "work", "work"], 2)
    tree = [(chance.choice(WAYS[:-1]), draw(chance, leaves, 2))]
    done = here.drygpu("run", "--report", "report.json", here.write("tree.py", TREE), repr(tree))
    status, outcome, found = verdict(here, done)
    assert (status, outcome, len(found)) == ((1, "failed", 1) if fault else (0, "passed", 0)), (tree, done.stderr)
