"""`drygpu.enable()`, in a real IPython kernel and in scripts."""

import sys

import pytest
from jupyter_client.manager import start_new_kernel

import drygpu

MODEL = """\
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [torch.nn.Linear(2, 2)]
    def forward(self, x):
        return self.layers[0](x)
"""
BUG = "Net().cuda()(torch.ones(2, 2, device='cuda'))\n"
HANG = """\
import os, torch.distributed as dist
def lonely(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if rank == 0:
        dist.barrier()
    dist.destroy_process_group()
torch.multiprocessing.start_processes(lonely, nprocs=2, start_method="fork")
"""


@pytest.fixture
def cell(here):
    """cell(source) -> (status, what appeared under it)."""
    variables = here.environment | {"IPYTHONDIR": str(here.folder), "NO_COLOR": "1"}
    manager, client = start_new_kernel(cwd=here.folder, env=variables)

    def execute(source):
        shown = []

        def note(message):
            shown.append(message["content"].get("text") or message["content"].get("ename", ""))

        reply = client.execute_interactive(source, output_hook=note, timeout=120, stop_on_error=False)
        return reply["content"]["status"], "".join(shown)

    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_in_a_kernel(cell):
    assert cell("import drygpu, torch\ndrygpu.enable(gpus=3)\nprint(torch.cuda.device_count())") == ("ok", "3\n")
    assert cell(MODEL) == ("ok", "")
    status, shown = cell(HANG)
    assert status == "error"
    assert "error[collective-on-some-ranks]" in shown
    for _ in range(2):
        status, shown = cell(BUG)
        assert status == "error"
        assert shown.startswith("RuntimeErrorerror[unregistered-module]")
        assert "cause: In[2]:4" in shown
        assert "4 | self.layers = [torch.nn.Linear(2, 2)]" in shown
    assert cell("1 / 0") == ("error", "ZeroDivisionError")
    assert cell("drygpu.enable(gpus=3)\nprint(torch.ones(1, device='cuda:2').device)") == ("ok", "cuda:2\n")
    assert cell("drygpu.enable(gpus=4)") == ("error", "SetupError")


def test_in_a_script_that_fails(here):
    done = here.call(
        sys.executable, here.write("train.py", "import drygpu\ndrygpu.enable()\nimport torch\n" + MODEL + BUG)
    )
    assert done.returncode == 1
    assert done.stderr.index("Traceback") < done.stderr.index("cause: train.py:7")
    assert done.stderr.endswith("drygpu: exercised GPU 0\n")


def test_a_script_that_passes_lists_what_never_ran(here):
    source = "import drygpu, torch\ndrygpu.enable()\ntorch.ones(1).cuda()\ndef validate(x):\n    return x.cuda()\n"
    done = here.call(sys.executable, here.write("train.py", source))
    assert done.returncode == 0 and "validate" in done.stderr, done.stderr


def test_a_script_whose_thread_died_does_not_exit_with_zero(here):
    source = f"import drygpu, threading, torch\ndrygpu.enable()\n{MODEL}threading.Thread(target=lambda: {BUG}).start()"
    done = here.call(sys.executable, here.write("train.py", source))
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "drygpu: failed (1 error): exercised GPU 0")


def test_in_a_script_that_hangs(here):
    done = here.call(sys.executable, here.write("train.py", "import drygpu, torch\ndrygpu.enable()\n" + HANG))
    assert done.returncode == 124
    assert done.stderr.count("error[collective-on-some-ranks]") == 1
    assert "Traceback" not in done.stderr


def test_under_a_run_it_gives_way(here):
    here.write("train.py", "import drygpu, sys\ndrygpu.enable(gpus=8)\nprint('torch' in sys.modules)")
    done = here.drygpu("run", "train.py")
    assert done.stdout == "False\n"
    assert "this run already has 2 GPUs" in done.stderr


def test_under_torchrun_it_asks_for_the_launcher(here):
    ranks = {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    done = here.call(sys.executable, "-c", "import drygpu; drygpu.enable()", env=ranks)
    assert "Put `drygpu run` before torchrun" in done.stderr


@pytest.mark.parametrize("arguments", [{"gpus": 65}, {"gpus": 1.5}, {"gpus": True}, {"memory": "x"}, {"gpu_model": ""}])
def test_bad_values(arguments):
    with pytest.raises(ValueError, match="is not a"):
        drygpu.enable(**arguments)
