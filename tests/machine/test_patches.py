"""What drygpu changes in torch, against the torch that is installed."""

import json
import subprocess
import sys

import pytest

# Prints the plain torch's names, and then what turning the devices on has changed.
SURVEY = """
import importlib, json, sys, types
import torch

def members():
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "torch" and each]
    owners = {getattr(each, "__name__", ""): each for each in modules if isinstance(each, types.ModuleType)}
    classes = [each for module in owners.values() for each in vars(module).values() if issubclass(type(each), type)]
    owners |= {f"{each.__module__}.{each.__qualname__}": each for each in classes}
    return {f"{owner}.{name}": member for owner, each in owners.items() for name, member in vars(each).items()}

plain, compiled_names, cuda_wheel = members(), dir(torch._C), torch._C._has_cuda
import drygpu
drygpu.enable()
from drygpu.machine import compat, patch
from drygpu.machine.cuda import compiled

now = members()
is_code = lambda member: callable(member) or isinstance(member, (property, staticmethod, classmethod))
survey = {
    "changed": [name for name, member in plain.items() if now.get(name, member) is not member and is_code(now[name])],
    "table": patch.TABLE,
    "plain": compiled_names,
    "patched": dir(torch._C),
    "cuda_wheel": cuda_wheel,
    "listed": compiled.cuda_wheel_names(),
    "made_up": hasattr(torch._C, "_cuda_no_such_function"),
}
print(json.dumps(survey))
"""

# These run again, so that their classes derive from the new compiled bases.
RELOADED = ("torch.cuda.streams.", "torch.cuda.graphs.", "torch.accelerator.graphs.")


@pytest.fixture(scope="module")
def survey():
    done = subprocess.run([sys.executable, "-c", SURVEY], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout.splitlines()[0])


def test_every_change_to_torch_is_in_the_table(survey):
    unlisted = [name for name in survey["changed"] if name not in survey["table"] and not name.startswith(RELOADED)]
    assert "torch.cuda._exchange_device" in survey["changed"]
    assert unlisted == []


def test_torch_c_has_the_names_of_the_cuda_wheel(survey):
    plain, listed = set(survey["plain"]), set(survey["listed"])
    assert not survey["made_up"]
    assert set(survey["patched"]) == plain | listed
    if survey["cuda_wheel"]:  # then it is the measure of the list, which serves the CPU wheel
        assert listed <= plain
        assert {name for name in plain if name.startswith(("_cuda_", "_nccl_", "_gds_"))} <= listed


def test_doctor_lists_the_patches_and_the_modules_that_await_one(plain_environment):
    command = [sys.executable, "-m", "drygpu", "doctor", "--patches"]
    done = subprocess.run(command, env=plain_environment, capture_output=True, text=True)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 0, done.stderr
    assert ["replace", "torch._C._cuda_init"] in rows
    assert ["later", "triton"] in [[how, name.split(".")[0]] for how, name in rows]


def test_a_module_whose_import_starts_drygpu_gets_every_patch_once_it_has_run(tmp_path, plain_environment):
    (tmp_path / "early.py").write_text(
        "import torch\nfrom drygpu.machine import patch\n"
        "for number in (1, 2):\n"
        "    patch.when_imported('early', lambda module, number=number: print(number, module.last))\n"
        "last = 'line'\n"
    )
    command = [sys.executable, "-c", "import early"]
    done = subprocess.run(command, cwd=tmp_path, env=plain_environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1 line", "2 line"], done.stderr
