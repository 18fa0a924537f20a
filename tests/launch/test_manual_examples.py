"""The commands and Python examples of the manual, run as they are written in a small project."""

import re
import shlex
import socket
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(set((CHECKOUT / "docs").glob("*.md")) - {CHECKOUT / "docs/findings.md"})]
# The start of each command that is not run here, and what runs it.
RUN_ELSEWHERE = {
    "pip install": ".ci/run",
    "python3 -m venv": ".ci/run and test_with_torch.py",
    "pytest tests/": ".ci/run",
    "python -m build": "test_packaging.py",
    "DRYGPU_PREBUILD=": "test_packaging.py",
}
TRAIN = """
import os

import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)
total = torch.ones(1, device=device)
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    dist.all_reduce(total)
    dist.destroy_process_group()
assert total.item() == int(os.environ.get("WORLD_SIZE", 1))
"""
SUITE = """
import pytest
import torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sum():
    assert torch.ones(2, device="cuda").sum().item() == 2
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    wanted = (line for line in lines if not line.startswith(tuple(RUN_ELSEWHERE)))
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in wanted})


@pytest.fixture
def project(here):
    for name in ("train.py", "package/train.py", "src/train.py"):
        here.write(name, TRAIN)
    here.write("train.sh", "python train.py\n")
    here.write("job.sbatch", "#!/bin/bash\n#SBATCH --gpus-per-node=2\nsrun python train.py\n")
    here.write("test_gpu.py", SUITE)
    with socket.socket() as probe:  # torchrun's default port may be another test's
        probe.bind(("127.0.0.1", 0))
        here.environment |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(probe.getsockname()[1])}
    here.environment["PATH"] = f"{sysconfig.get_path('scripts')}:{here.environment['PATH']}"
    return here


@pytest.mark.parametrize("command", commands())
def test_command(project, command):
    done = project.call(*shlex.split(command))
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    if command.startswith(("drygpu run", "pytest")):
        assert "exercised GPU" in output


def test_the_library_example(project):
    [example] = blocks(CHECKOUT / "docs/library.md", "python")
    done = project.drygpu("run", "--strict", project.write("example.py", example))
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr


def test_the_enable_example(project):
    _, enable = blocks(CHECKOUT / "docs/pytest.md", "python")  # test_pytest_plugin.py runs the first
    done = project.call("python", "-c", enable + "import torch; print(torch.cuda.device_count())")
    assert done.stdout == "2\n", done.stderr


def test_the_suppression_example(project):
    [example] = blocks(CHECKOUT / "docs/checking.md", "python")
    assert project.drygpu("check", project.write("quiet.py", example)).returncode == 0
    assert project.drygpu("check", project.write("loud.py", re.sub("#.*", "", example))).returncode == 1


@pytest.mark.parametrize("page", ["checking.md", "running.md"])
def test_the_settings_examples(project, page):
    [example] = blocks(CHECKOUT / "docs" / page, "toml")
    project.write("pyproject.toml", example)
    done = project.drygpu("check", "src")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))
    for file, section in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert section in {re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings}, section
