"""Run many programs for the price of one `import torch`: each in a fork of a process that has not started CUDA.

This file is passed to `python -c`, so that its frames are not taken for the user's.
"""

import atexit
import dataclasses
import json
import os
import runpy
import sys

import torch
import torch._dynamo  # the first optimizer imports it, which takes longer than any of the programs

from drygpu.protocol import records
from drygpu.settings import Settings


def run(folder, script, gpus, memory):
    os.chdir(folder)
    log = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    settings = dataclasses.replace(Settings.from_environment(), folder=folder)
    os.environ.update(settings.to_environment())
    records.start(settings)
    if memory:
        torch.cuda.set_per_process_memory_fraction(memory * 2**20 / torch.cuda.get_device_properties(0).total_memory)
    sys.dont_write_bytecode = True
    sys.argv, sys.path[0] = [script], os.path.dirname(script)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


statuses = []
for job in json.load(sys.stdin):
    if child := os.fork():
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    else:
        status = run(**job)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
print(json.dumps(statuses))
