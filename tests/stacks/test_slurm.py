"""Batch scripts. The expected values are those of the manual pages of sbatch and srun."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import pytest

from drygpu.launch.slurm import hosts, request
from drygpu.protocol.status import Refusal


@pytest.fixture
def submit(tmp_path, plain_environment):
    """submit(script, *words): write job.sbatch and run `drygpu run WORDS`. A real SLURM would leave a file."""
    real = tmp_path / "real"
    real.mkdir()
    for name in ("sbatch", "srun", "scancel"):
        (real / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/reached\n")
        (real / name).chmod(0o755)
    path = os.pathsep.join([str(real), os.path.dirname(sys.executable), os.environ["PATH"]])

    def run_job(script, *words):
        (tmp_path / "job.sbatch").write_text("#!/bin/bash\n" + textwrap.dedent(script))
        command = [
            sys.executable,
            "-m",
            "drygpu",
            "run",
            "--report",
            "report.json",
            *(words or ["sbatch", "job.sbatch"]),
        ]
        env = plain_environment | {"PATH": path, "SLURM_GPUS_PER_TASK": "99"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert not (tmp_path / "reached").exists()
        report = tmp_path / "report.json"
        done.report = json.loads(report.read_text()) if report.exists() else None
        done.lines = lambda tag: sorted(
            line.split(" ", 1)[1] for line in done.stdout.splitlines() if line.startswith(tag)
        )
        return done

    return run_job


@pytest.mark.parametrize(
    "options, tasks, gpus",
    [
        ("", [1], None),
        ("-N2 --gres=gpu", [1, 1], 1),
        ("-N 3-5 -n 7 --gres=tmp:10G,gpu:a100:4 --exclusive=user", [3, 2, 2], 4),
        ("--ntasks=6 --ntasks-per-node 4 --gpus-per-task=2", [3, 3], 6),
        ("--nodes=4 -n2 --gpus=h100:8", [1, 1], 4),
        ("--gpus=4 --gpus-per-task=1 --part gpu -t 1:00", [4], 4),
    ],
)
def test_layout(options, tasks, gpus):
    job = request.parse("sbatch", [*options.split(), "job.sh", "--nodes", "--exclusive=x"])
    assert (job.tasks_by_node(), job.gpus_on_node(), job.command) == (
        tasks,
        gpus,
        ["job.sh", "--nodes", "--exclusive=x"],
    )


@pytest.mark.parametrize("options", ["--nodes=0", "-n x", "--gpu-count=2", "-G-1", "-N1 -n3 --ntasks-per-node=2"])
def test_bad_options_are_refused(options):
    with pytest.raises(Refusal):
        job = request.parse("sbatch", options.split())
        job.tasks_by_node(), job.gpus_on_node()


def test_host_lists():
    assert hosts.expanded("a[08-10,12],b,r[1-2]n[3]") == ["a08", "a09", "a10", "a12", "b", "r1n3", "r2n3"]
    assert hosts.listed([0, 1, 2, 4]) == "127.0.0.[1-3,5]"


def test_the_script_runs_once_and_its_steps_run_on_the_nodes(submit):
    script = """
        #SBATCH --nodes=3 --ntasks-per-node=2  # overridden
        #SBATCH -J "my job" --gres=gpu:tesla_t4:2
        module load cuda
        #SBATCH --ntasks=1
        nodes=($(scontrol show hostnames))
        echo job $1 $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_TASKS_PER_NODE ${nodes[@]} $(nvidia-smi -L | grep -c T4)
        task='echo $0 $SLURM_PROCID/$SLURM_NTASKS $SLURM_NODEID.$SLURM_LOCALID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'
        srun sh -c "$task" all
        srun -N1 -n2 -w ${nodes[1]} --gpus-per-task=1 sh -c "$task" bound
        srun -N3 true; echo status $?
        PATH=$PWD/real:$PATH srun sh -c 'exit $SLURM_PROCID'; echo status $?
    """
    done = submit(script, "sbatch", "-N2", "job.sbatch", "first")
    assert done.lines("job") == ["first my job 4 2(x2) 127.0.0.1 127.0.0.2 2"], done.stderr
    assert done.lines("all") == [f"{rank}/4 {rank // 2}.{rank % 2} 127.0.0.{rank // 2 + 1} 0,1" for rank in range(4)]
    assert done.lines("bound") == ["0/2 0.0 127.0.0.2 0", "1/2 0.1 127.0.0.2 1"]
    assert done.lines("status") == ["1", "3"]


def test_a_login_shell_keeps_the_commands_and_knows_its_limits(submit, tmp_path, plain_environment):
    plain_environment["HOME"] = str(tmp_path)
    (tmp_path / ".bash_profile").write_text("PATH=/usr/bin:/bin")
    (tmp_path / "login.sbatch").write_text(
        """#!/bin/bash -l
#SBATCH -N2 --gres=gpu:2 --mem=2G --time=1-2:03
set -eu
echo job $(nvidia-smi -L | wc -l) $SLURM_MEM_PER_NODE $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))
srun -n4 --gpus-per-task=1 --gpu-bind=closest sh -c 'echo task $(hostname) $SLURM_GTIDS $CUDA_VISIBLE_DEVICES'
"""
    )
    done = submit("", "sbatch", "login.sbatch")
    assert done.lines("job") == [f"2 2048 {26 * 3600 + 180}"], done.stderr
    assert done.lines("task") == ["127.0.0.1 0,1 0", "127.0.0.1 0,1 1", "127.0.0.2 2,3 0", "127.0.0.2 2,3 1"]


def test_srun_may_be_the_whole_job(submit):
    assert submit("", "srun", "-N2", "sh", "-c", "echo node $SLURM_NODEID").lines("node") == ["0", "1"]


@pytest.mark.parametrize("words", [("sbatch", "job.sbatch"), ("bash", "job.sbatch")])
def test_nothing_reaches_the_scheduler(submit, words):
    done = submit("sbatch job.sbatch; scancel 1; true", *words)
    assert done.returncode == 125 and [each["kind"] for each in done.report["findings"]] == ["unsupported"] * 2


def test_another_size_than_the_jobs_is_refused(submit):
    done = submit("#SBATCH --gres=gpu:8\n", "--gpus", "2", "sbatch", "job.sbatch")
    assert done.returncode == 125 and "--gpus is 2, but the SLURM job asks for 8" in done.stderr


TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
print(f"sum {total.item()}\\n", end="")
dist.destroy_process_group()
"""
LIGHTNING = """
import torch
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cuda", devices=1, num_nodes=2, strategy="ddp")
fabric.launch()
total = fabric.all_reduce(torch.ones(1, device=fabric.device), reduce_op="sum").item()
print(f"sum {total} {type(fabric.strategy.cluster_environment).__name__}\\n", end="")
"""
needs_lightning = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")


def test_torchrun_under_srun(submit, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    done = submit(
        """
        #SBATCH -N2 --gpus-per-task=1
        export PYTHONPATH=$PWD
        head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1):$((20000 + SLURM_JOB_ID % 10000))
        srun python -m torch.distributed.run --nnodes $SLURM_NNODES --rdzv-backend c10d --rdzv-endpoint $head train.py
        """
    )
    assert (done.returncode, done.lines("sum")) == (0, ["2.0"] * 2), done.stderr


@needs_lightning
def test_lightning_detects_the_job(submit, tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    done = submit("#SBATCH -N2 --ntasks-per-node=1 --gres=gpu:1\nsrun python train.py")
    assert (done.returncode, done.lines("sum")) == (0, ["2.0 SLURMEnvironment"] * 2), done.stderr


@needs_lightning
def test_lightning_still_starts_its_own_ranks_where_nodes_have_a_local_rank(run):
    source = """
        import os
        if os.environ["NODE_RANK"] == os.environ["LOCAL_RANK"] == "0":
            from lightning.fabric.plugins.environments import LightningEnvironment
            print("launched by others:", LightningEnvironment().creates_processes_externally)
    """
    assert "launched by others: False" in run(source, "--nodes", "2").stdout
