"""The wheel, built from the source distribution and installed outside the checkout."""

import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
BUILD = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "."]
SUITE = """
import torch

def test_devices():
    assert torch.ones(2, device="cuda:2").sum().item() == 2
"""


def test_a_wheel_runs_with_no_compiler_and_no_cache(here, make_environment):
    here.environment.pop("PYTHONPATH", None)
    built = here.call(*BUILD, CHECKOUT, env={"DRYGPU_PREBUILD": sys.executable})
    assert built.returncode == 0, built.stdout + built.stderr
    [wheel] = here.folder.glob("*.whl")
    assert not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("METADATA")))
        assert b"Requires-Dist: torch" not in metadata
        python, site_packages = make_environment(borrow=True)
        archive.extractall(site_packages)

    cache = here.folder / "cache"
    here.environment |= {"PATH": str(python.parent), "HOME": str(cache), "XDG_CACHE_HOME": str(cache)}
    here.environment.pop("DRYGPU_CACHE", None)
    program = "import torch; print(torch.ones(1, device='cuda:1').device)"
    done = here.call(python, "-m", "drygpu", "run", python, "-I", "-c", program)
    assert (done.stdout, done.stderr) == ("cuda:1\n", "drygpu: passed: exercised GPU 1\n")
    here.write("test_gpu.py", SUITE)
    assert "1 passed" in here.call(python, "-m", "pytest", "--drygpu", "3", "test_gpu.py").stdout
    assert not list(cache.rglob("*.so"))


@pytest.mark.parametrize(("interpreters", "wheels"), [("", ["py3-none-any"]), ("/no/such/python", [])])
def test_cores_are_built_for_exactly_the_named_interpreters(here, interpreters, wheels):
    done = here.call(*BUILD, "--wheel", CHECKOUT, env={"DRYGPU_PREBUILD": interpreters})
    assert [wheel.stem.split("-", 2)[2] for wheel in here.folder.glob("*.whl")] == wheels
    assert (done.returncode == 0) == bool(wheels)
