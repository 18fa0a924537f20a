"""--batches, --steps and --keep-going, and what a run says about the code that it did not reach."""

import contextlib
import os
import re
import sqlite3
import sys

import pexpect
import pytest

from drygpu.launch import option_values

FIVE_BUGS = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.heads = [nn.Linear(4, 2)]  # bug

    def forward(self, x):
        noise = torch.randn(4)  # bug
        hidden = self.stem(x) + noise
        return self.heads[0](hidden * noise)

def to_array(tensor):
    try:
        return tensor.numpy()
    except TypeError:
        return tensor.cpu().numpy()

def validate(model, loader):
    for x, y in loader:
        scores = model(x.cuda()).detach()
        hits = scores.argmax(1) == y  # bug
        to_array(hits)
        print(scores.numpy().shape)  # bug

def resume():
    state = torch.load("last.pt", map_location="cuda")  # bug
    torch.set_rng_state(state["rng"])  # bug

model = Net().cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(10**6, 4), torch.zeros(10**6).long()), batch_size=2)
for x, y in loader:
    nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
validate(model, loader)
torch.save({"rng": torch.get_rng_state()}, "last.pt")
resume()
print("finished", len(loader))
"""
RANKS = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader

def work(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.arange(1000.0 + rank).unsqueeze(1) + rank
    endless = iter(DataLoader(data))
    print([next(endless) for _ in range(5)] and "drawn")
    for x in DataLoader(data, batch_size=10):
        model(x.cuda()).sum().backward()
        optimizer.step()
        print("step")
    for x in DataLoader(data, batch_size=10):
        model.module(x.cuda())
    dist.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
print("after")
"""
UNTRIED = """
import torch

@torch.no_grad()
def evaluate(model):
    x = torch.ones(2)
    x.cuda()
    return model(x)

class Saver:
    def save(self, model):
        return model.cpu()

def describe():
    return "no device here"

def train(model):
    return model(torch.ones(2).cuda())

model = torch.nn.Linear(2, 2).cuda()
for epoch in range(2):
    train(model)
    if epoch == 9:
        evaluate(model)
"""


def run(here, source, *flags):
    here.write("train.py", source)
    return here.drygpu("run", "--report", "report.json", *flags, "train.py")


def test_one_run_lists_five_bugs_and_keeps_the_old_checkpoint(here):
    here.write("last.pt", "three days of training")
    done = run(here, FIVE_BUGS, "--batches", "2", "--keep-going")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "finished 2"), done.stderr
    marked = {number for number, line in enumerate(FIVE_BUGS.lstrip().splitlines(), 1) if line.endswith("# bug")}
    found = here.report()["findings"]
    assert len(found) == 5, done.stderr
    assert all({each["cause"]["line"], each["crash"]["line"]} & marked for each in found), done.stderr
    assert (here.folder / "last.pt.before-drygpu").read_text() == "three days of training"
    assert "The earlier file is kept as last.pt.before-drygpu" in done.stderr

    done = run(here, FIVE_BUGS)
    assert here.report()["findings"] == found[:1]
    assert "`drygpu run --keep-going`" in done.stderr


def test_a_repair_between_two_gpus_causes_no_further_finding(here):
    source = """
        import torch
        lower, upper = torch.nn.Linear(2, 2).to("cuda:0"), torch.nn.Linear(2, 2).to("cuda:1")
        mask = torch.ones(2, device="cuda:0")
        hidden = mask * upper(lower(mask).to("cuda:1"))
        lower(upper(hidden)).add_(mask)
    """
    done = run(here, source, "--keep-going")
    assert sorted(each["crash"]["line"] for each in here.report()["findings"]) == [4, 5], done.stderr
    assert "`hidden`" not in done.stderr


def test_uneven_shards_are_told_from_the_true_lengths(here):
    done = run(here, RANKS, "--batches", "2")
    assert (done.returncode, done.stdout.count("step"), done.stdout.count("drawn")) == (0, 4, 2), done.stderr
    [finding] = here.report()["findings"]
    assert (finding["kind"], finding["cause"]["line"]) == ("uneven-steps", 12)
    assert "101 batches on rank 1 and 100 on rank 0" in finding["message"]


def test_steps_ends_all_ranks_and_runs_nothing_after(here):
    done = run(here, RANKS, "--steps", "3")
    assert (done.returncode, here.report()["outcome"], here.report()["findings"]) == (0, "passed", []), done.stderr
    assert (done.stdout.count("step"), "after" in done.stdout) == (4, False)


def test_functions_that_never_ran_are_listed_with_what_the_checker_suspects(here):
    done = run(here, UNTRIED, "--strict")
    assert (done.returncode, here.report()["findings"]) == (0, [])
    listed = [(each["function"], each["line"], len(each["unconfirmed"])) for each in here.report()["not_run"]]
    assert listed == [("evaluate", 4, 1), ("Saver.save", 10, 0)]
    assert "unconfirmed[discarded-move]" in done.stderr


def test_a_program_that_cannot_start_gets_that_list_too(here):
    done = run(here, "import missing_module" + UNTRIED)
    assert done.returncode == 1
    assert [each["function"] for each in here.report()["not_run"]] == ["evaluate", "Saver.save", "train"]


@pytest.mark.parametrize(
    "command",
    [
        "echo new > out/model.pt",
        "echo new > fresh; mv fresh out/model.pt; echo newer > out/model.pt",
        "rm -r out",
        "echo new > link",
        "echo more >> link",
        "echo more >> out/model.pt; rm out/model.pt",
        "printf N 1<> out/model.pt",
        "truncate -s 1 out/model.pt",
        "\"$0\" -c \"open('out/model.pt', 'a').truncate(0)\"",
        '"$0" -c "import numpy; numpy.memmap(\'out/model.pt\')[0] = 0"',
    ],
)
def test_an_older_file_is_kept_however_it_is_destroyed(here, command):
    here.write("out/model.pt", "old")
    here.write("same.txt", "same\n")
    (here.folder / "link").symlink_to("out/model.pt")
    script = f"{command}; echo same > same.txt; echo 1 > own; echo 2 > own"
    here.drygpu("run", "--batches", "1", "sh", "-c", script, sys.executable)
    kept = {str(path.relative_to(here.folder)): path.read_text() for path in here.folder.rglob("*before-drygpu*")}
    assert kept == {"out/model.pt.before-drygpu": "old"}
    assert not list(here.folder.glob(".drygpu*"))


STARTS_CHILDREN = """
import ctypes, os, shlex, subprocess, sys

libc = ctypes.CDLL(None)
libc.popen.restype = ctypes.c_void_p
ways = {
    "subprocess": lambda words: subprocess.run(words),
    "fresh": lambda words: subprocess.run(words, env={}),
    "env": lambda words: subprocess.run(["/usr/bin/env", "-i", *words]),
    "export": lambda words: subprocess.run(["/bin/sh", "-c", 'export LD_PRELOAD=libm.so.6; "$@"', "sh", *words]),
    "system": lambda words: os.system(shlex.join(words)),
    "popen": lambda words: libc.pclose(ctypes.c_void_p(libc.popen(shlex.join(words).encode(), b"w"))),
    "spawn": lambda words: os.waitpid(os.posix_spawn(words[0], words, os.environ), 0),
    "spawnp": lambda words: os.waitpid(os.posix_spawnp("sh", words, os.environ), 0),
    "execv": lambda words: os.execv(words[0], words),
    "fexecve": lambda words: os.execve(os.open(words[0], os.O_RDONLY), words, os.environ),
    "execl": lambda words: libc.execl(b"/bin/sh", *map(str.encode, words), None),
    "execlp": lambda words: libc.execlp(b"sh", *map(str.encode, words), None),
    "execle": lambda words: libc.execle(b"/bin/sh", *map(str.encode, words), None, (ctypes.c_char_p * 2)(b"A=1")),
}
for name in sys.argv[2:]:
    if not os.fork():
        exec(sys.argv[1])
        ways[name](["/bin/sh", "-c", f'echo "$LD_PRELOAD" > {name}.pt'])
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("change", ["pass", "os.environ.clear()", "os.environ['LD_PRELOAD'] = 'libm.so.6'"])
def test_files_are_kept_whatever_environment_a_child_is_given(here, change):
    ways, fresh = set(re.findall(r'"(\w+)": lambda', STARTS_CHILDREN)), {"fresh", "env", "execle"}
    for way in ways:
        here.write(f"{way}.pt", "old")
    here.drygpu("run", "--steps", "1", here.write("job.py", STARTS_CHILDREN), change, *ways)
    assert {
        path.name.split(".")[0] for path in here.folder.glob("*.before-drygpu") if path.read_text() == "old"
    } == ways
    preloads = {way: (here.folder / f"{way}.pt").read_text() for way in ways}
    assert {text.count("keeper-") for text in preloads.values()} == {1}
    with_their_own = {way for way, text in preloads.items() if text.startswith("libm.so.6:")}
    assert with_their_own == (ways - fresh if "libm" in change else {"export"})


def test_a_file_is_put_back_with_its_mode_and_time_unless_another_process_writes_it(here):
    own, shared = here.write("own.log", "old\n"), here.write("shared.log", "old\n")
    own.chmod(0o664)
    before = own.stat()
    with shared.open("a"):
        here.drygpu("run", "--shapes-only", "sh", "-c", "echo new | tee -a own.log shared.log")
    assert {path.name: path.read_text() for path in here.folder.iterdir()} == {
        "own.log": "old\n",
        "own.log.shapes-only": "old\nnew\n",
        "shared.log": "old\nnew\n",
        "shared.log.before-drygpu": "old\n",
    }
    assert (own.stat().st_mode, own.stat().st_mtime_ns) == (before.st_mode, before.st_mtime_ns)


def test_the_file_that_takes_the_runs_output_is_not_kept(here):
    with here.write("out.txt", "old\n").open("a") as output:
        command = ("run", "--steps", "1", "sh", "-c", "echo a; echo b >> /dev/stdout")
        here.drygpu(*command, stdout=output, capture_output=False)
    assert [path.read_text() for path in here.folder.iterdir()] == ["old\na\nb\n"]


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    ("flag", "old", "new"),
    [("--steps=1", "runs.db.before-drygpu", "runs.db"), ("--shapes-only", "runs.db", "runs.db.shapes-only")],
)
def test_a_database_is_kept_though_the_run_never_closes_it(here, journal, flag, old, new):
    def ask(name, *statements):
        with contextlib.closing(sqlite3.connect(here.folder / name, isolation_level=None)) as database:
            return [database.execute(statement).fetchall() for statement in statements][-1]

    ask("runs.db", f"pragma journal_mode={journal}", "create table runs as select 'real' as name")
    source = """
        import os, sqlite3
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.execute("update runs set name = 'dry'")
        os._exit(0)
    """
    run(here, source, flag)
    assert [ask(name, "select name from runs") for name in (old, new)] == [[("real",)], [("dry",)]]


def test_a_large_file_is_copied_only_when_it_is_written(here):
    for name in ("read", "marked", "written", "mapped"):
        os.truncate(here.write(name, "old"), (1 << 30) + 1)
    source = """
        import fcntl, glob, numpy, os
        assert numpy.memmap("read")[0] == ord("o")
        for name, marks in (("read", [b"new", b"old"]), ("marked", [b"new"]), ("written", [b"new"])):
            for mark in marks:
                os.pwrite(os.open(name, os.O_RDWR), mark, 0)
        numpy.memmap("mapped")[0] = 0
        file = open("written", "r+b", buffering=0)
        print(len(glob.glob(".drygpu-kept-*/*[0-9]")))
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.write(b"new" * 2000)
        print(f" {os.getpid()} " in open("/proc/locks").read())
    """
    done = run(here, source, "--steps", "1")
    kept = {path.name: path for path in here.folder.glob("*.before-drygpu")}
    with kept["written.before-drygpu"].open("rb") as file:
        assert file.read(6000) == b"old".ljust(6000, b"\0")
    header = b"".join(path.read_bytes() for path in here.folder.glob("*.header.before-drygpu"))
    for path in kept.values():
        path.unlink()
    copies, is_locked = done.stdout.split()
    assert is_locked == "True"
    if copies == "4":
        pytest.skip("this file system shares blocks, so a file of any size is copied at once")
    assert (copies, len(kept), header) == ("0", 2, b"old".ljust(4096, b"\0"))
    assert "The run changed mapped in place" in done.stderr


def test_a_second_run_does_not_overwrite_what_the_first_kept(here):
    here.write("model.pt", "old\n")
    for text in ("first", "second"):
        here.drygpu("run", "--steps", "1", "sh", "-c", f"echo {text} > model.pt")
    assert [path.read_text() for path in sorted(here.folder.iterdir())] == ["second\n", "old\n", "first\n"]


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("10m", 600), ("2h", 7200)])
def test_a_time_limit_has_units(text, seconds):
    assert option_values.seconds(text) == seconds


def test_a_stall_is_described_and_a_terminal_gets_a_status_line(here):
    launcher = """
        import sys
        from drygpu import cli
        from drygpu.launch import progress, supervisor
        supervisor.STALL, progress._SHOW_AFTER = 2, 0
        sys.exit(cli.main(["run", "train.py"]))
    """
    here.write(
        "train.py", "import os, time, torch\ntorch.ones(1).cuda()\nwhile not os.path.exists('go'): time.sleep(0.1)"
    )
    arguments, variables = [str(here.write("launcher.py", launcher))], here.environment | {"TERM": "xterm"}
    terminal = pexpect.spawn(sys.executable, arguments, cwd=here.folder, env=variables, encoding="utf-8", timeout=120)
    terminal.expect_exact("\x1b[1;23r")
    terminal.expect(r"drygpu: 0:\d\d, 0 steps, 0 collectives")
    terminal.expect_exact("nothing has happened for 2 s")
    terminal.expect_exact("train.py:3 in <module>")
    here.write("go", "")
    terminal.expect_exact("\x1b[r")
    terminal.expect_exact("exercised GPU 0")
    assert terminal.wait() == 0
