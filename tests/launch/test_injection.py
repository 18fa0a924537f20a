"""How the bootstrap reaches a process. Stand-ins for torch and for the steps around its import keep this quick."""

import shutil
import sys
from pathlib import Path

import pytest

SPY = """
import importlib.machinery, importlib.util, sys, types
steps = []
spy = sys.modules["drygpu.machine.start.startup"] = types.ModuleType("spy")
spy.before_torch = lambda settings: steps.append(("before", "torch" in sys.modules))
spy.after_torch = lambda settings: steps.append(("after", sys.modules["torch"].complete))
sys.path.insert(0, "stand-in")
importlib.util.find_spec("torch")
assert not steps
import torch
assert type(torch.__loader__) is type(torch.__spec__.loader) is importlib.machinery.SourceFileLoader
print(steps)
"""
REACHED = "[('before', False), ('after', True)]\n"


@pytest.fixture
def spied(here):
    here.write("stand-in/torch/__init__.py", "complete = True")
    here.write("spy.py", SPY)
    return here


def test_a_process_that_never_imports_torch_loads_almost_nothing(here):
    listing = "import sys; print(*sys.modules)"
    plain = set(here.call(sys.executable, "-c", listing).stdout.split())
    under = set(here.drygpu("run", sys.executable, "-c", listing).stdout.split())
    assert under - plain - {"sitecustomize"} - {"__future__", "_posixsubprocess", "atexit"} == {
        "drygpu",
        *(f"drygpu.machine{rest}" for rest in ("", ".bootstrap", ".start", ".start.children")),
    }


def test_a_child_of_another_environment_sees_drygpu_and_none_of_its_neighbours(spied, make_environment):
    python, _ = make_environment(borrow=False)
    script = 'PYTHONPATH=${PYTHONPATH%%:*}; "$0" spy.py && "$0" -c "import psutil"'
    done = spied.drygpu("run", "sh", "-c", script, python)
    assert done.stdout == REACHED
    assert "No module named 'psutil'" in done.stderr


def test_an_existing_sitecustomize_still_runs(spied):
    spied.write("custom/sitecustomize.py", "print('customised')")
    spied.write("show.py", "import sitecustomize, sys; print(sitecustomize.__file__, *sys.path)")
    script = 'PYTHONPATH="$PYTHONPATH:custom"; "$0" spy.py; "$0" show.py'
    *first, paths = spied.drygpu("run", "sh", "-c", script, sys.executable).stdout.splitlines(keepends=True)
    assert first == ["customised\n", REACHED, "customised\n"]
    assert Path(paths.split()[0]).parent.name == "custom"
    assert "machine/site" not in paths


@pytest.mark.parametrize("launch", ['"$0" -I', 'PYTHONPATH= "$0"', '"$0"'], ids=["-I", "reset PYTHONPATH", "both ways"])
def test_the_pth_file_reaches_what_pythonpath_cannot(spied, make_environment, source_root, launch):
    python, site_packages = make_environment(borrow=False)
    (site_packages / "drygpu").symlink_to(source_root / "drygpu")
    shutil.copy(Path(__file__).parents[2] / "src" / "drygpu.pth", site_packages)
    assert spied.drygpu("run", "sh", "-c", f"{launch} spy.py", python).stdout == REACHED
    assert spied.call(python, "-I", "-c", "import sys; print('drygpu' in sys.modules)").stdout == "False\n"


def test_a_process_that_cannot_have_the_devices_ends_the_run_with_one_message(here):
    here.write("torch/__init__.py", "")
    here.write("train.py", "try:\n    import torch\nexcept BaseException:\n    pass\nprint('went on')")
    script = '"$0" train.py; echo "status $?"; "$0" train.py; true'
    done = here.drygpu("run", "--report", "report.json", "sh", "-c", script, sys.executable)
    assert (done.returncode, done.stdout) == (125, "status 125\n")
    assert done.stderr.count("drygpu could not work") == 1
    assert "Traceback" not in done.stderr
    assert here.report()["outcome"] == "unchecked"


def test_no_torch_is_said_before_the_program_starts(here, make_environment, source_root):
    python, site_packages = make_environment(borrow=False)
    (site_packages / "psutil").symlink_to(Path(sys.modules["psutil"].__file__).parent)
    here.write("train.py", "print('started')")
    variables = {"PYTHONPATH": str(source_root), "PATH": str(python.parent)}
    done = here.call(python, "-m", "drygpu", "run", "train.py", env=variables)
    assert (done.returncode, done.stdout) == (125, "")
    assert "torch" in done.stderr
    assert "Traceback" not in done.stderr
    doctor = here.call(python, "-m", "drygpu", "doctor", env=variables)
    assert doctor.returncode == 1
    assert "FAIL  run" in doctor.stdout
