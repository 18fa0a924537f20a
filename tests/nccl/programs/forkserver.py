"""Imports torch once, and then forks the ranks of one program after another. Each line of input is a request."""

import json
import os
import runpy
import sys
import traceback

import torch
import torch._dynamo  # the first optimizer would import it, in every rank

from drygpu.machine import observe
from drygpu.machine.start import install
from drygpu.settings import Settings


def be_rank(rank, request):
    os.chdir(request["folder"])
    output = os.open(f"output{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(request["ranks"]))
    os.environ["STORE"] = f"file://{request['folder']}/store"
    torch.manual_seed(rank)
    status = 0
    try:
        runpy.run_path(request["program"], run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException as error:
        observe.record_failure(error)
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


install.install(Settings.from_environment())
for line in sys.stdin:
    request = json.loads(line)
    pids = [os.fork() or be_rank(rank, request) for rank in range(request["ranks"])]
    print(json.dumps(pids), flush=True)
    for _ in pids:
        print(json.dumps(os.waitstatus_to_exitcode(os.wait()[1])), flush=True)
