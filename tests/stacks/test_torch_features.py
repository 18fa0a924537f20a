"""torch's own features, and GPU code that cannot run."""

import importlib.util
import subprocess
import sys

import pytest

# Python's headers may be missing, so the few structures are spelt out.
EXTENSION = """
__attribute__((section(".nv_fatbin"), used)) static const char kernels[] = "";
struct Method { const char* name; void* (*call)(void*, void*); int flags; const char* doc; };
struct Module { long count; void* head[4]; const char *name, *doc; long size; Method* methods; void* rest[4]; };
extern "C" {
void *PyModule_Create2(Module*, int), *PyLong_FromLong(long);
static Method methods[] = {{"launch", [](void*, void*) { return PyLong_FromLong(0); }, 1}, {}};
static Module module = {1, {}, "fused", "", -1, methods};
void* PyInit_fused() { return PyModule_Create2(&module, 3); }
int scale(void*, int factor) { return factor; }
}
"""
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


def test_graphs(program):
    program("graphs")


def test_sharing_loaders_and_profiler(program):
    assert any("profiler" in note for note in program("processes").report["notes"])


def test_compilers_run_without_triton_and_say_so_once(program):
    assert sum("torch.compile" in note for note in program("compilers").report["notes"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA binaries are ELF files")
def test_gpu_code_is_refused_by_name(program, tmp_path):
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "fused.so"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    assert program("gpu_code", status=125).report["outcome"] == "unsupported"


@needs_triton
@pytest.mark.parametrize("env", [{}, {"TRITON_INTERPRET": "1"}], ids=["by default", "when asked to interpret"])
def test_triton_kernels(program, env):
    assert any(
        "Triton's interpreter" in note for note in program("triton_kernels", status=125, env=env).report["notes"]
    )
