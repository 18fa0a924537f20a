"""Imports torch once, and then forks the ranks of one traced run after another. Each line of input is a request."""

import dataclasses
import json
import os
import runpy
import sys
import traceback

import torch
import torch._dynamo  # the first optimizer would import it, in every rank
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401

from drygpu.machine import compare
from drygpu.machine.start import install
from drygpu.settings import Settings


def be_rank(rank, request):
    os.chdir(request["folder"])
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(request["gpus"])))
    if request["ranks"]:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": request["ranks"], "MASTER_PORT": request["port"]}
        os.environ.update({name: str(value) for name, value in sizes.items()}, MASTER_ADDR="127.0.0.1")
    status, sys.argv = 0, request["command"]
    try:
        compare.install(dataclasses.replace(Settings.from_environment(), trace=request["trace"]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


install.install(Settings.from_environment())
for line in sys.stdin:
    request = json.loads(line)
    pids = [os.fork() or be_rank(rank, request) for rank in range(request["ranks"] or 1)]
    print(json.dumps(pids), flush=True)
    for _ in pids:
        print(json.dumps(os.waitstatus_to_exitcode(os.wait()[1])), flush=True)
