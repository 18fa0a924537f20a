"""What is decided once for a process: the machine's shape, the lazy start, forks and the driver."""

import shutil
import subprocess
import sys

import pytest

from drygpu.machine import compat


def test_visible_devices_may_be_set_until_the_first_use(run):
    result = run(
        """
        import os, torch
        assert torch.cuda.device_count() == 64
        os.environ["CUDA_VISIBLE_DEVICES"] = "63,2,99,1"
        assert not torch.cuda.is_initialized()
        torch.ones(1, device="cuda:0")
        assert torch.cuda.device_count() == 2
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        gpu = torch.cuda.get_device_properties(1)
        bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        print(torch.cuda.device_count(), gpu.name, gpu.major, gpu.total_memory >> 30, bfloat16)
        """,
        *("--gpus", "64", "--gpu-model", "T4"),
    )
    assert result.stdout == "2 Tesla T4 7 14 False\n"
    assert result.report["exercised"]["gpus"] == [63]


@pytest.mark.parametrize(
    ("gpus", "visible", "words"), [("0", "0", "Found no NVIDIA driver"), ("2", "", "No CUDA GPUs are available")]
)
def test_without_a_gpu(run, gpus, visible, words):
    result = run(
        """
        import torch
        x = torch.ones(2, requires_grad=True)
        x.sum().backward()
        print(torch.cuda.is_available(), torch.backends.cuda.is_built(), torch.accelerator.is_available())
        x.cuda()
        """,
        *("--gpus", gpus),
        env={"CUDA_VISIBLE_DEVICES": visible},
    )
    assert (result.status, result.stdout) == (1, "False True False\n")
    assert words in result.stderr


def test_a_model_has_its_own_figures(run):
    result = run(
        """
        import torch
        gpu = torch.cuda.get_device_properties(0)
        print(gpu.total_memory >> 20, gpu.L2_cache_size >> 20, gpu.shared_memory_per_multiprocessor >> 10)
        print(gpu.max_threads_per_multi_processor, torch.cuda.mem_get_info()[1] == gpu.total_memory)
        """,
        *("--gpu-model", "L40S"),
    )
    assert result.stdout.split() == ["45589", "96", "100", "1536", "True"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="builds a mock of macOS's hooks")
def test_a_torch_that_was_built_with_mps(tmp_path, plain_environment):
    torch = compat.find_torch()
    (tmp_path / "mps.cpp").write_text(
        """
        #include <ATen/detail/MPSHooksInterface.h>
        struct Built : at::MPSHooksInterface {
          bool isBuilt() const { return true; }
          bool hasMPS() const { return true; }
        };
        static auto* built = new ((void*)&at::detail::getMPSHooks()) Built;
        """
    )
    flags = [f"-I{torch.folder}/include", f"-L{torch.folder}/lib", "-lc10", "-ltorch_cpu", *torch.abi_flags]
    subprocess.run(
        ["g++", "-std=c++20", "-shared", "-fPIC", "mps.cpp", "-o", "mps.so", *flags], cwd=tmp_path, check=True
    )
    program = """if True:
        import ctypes, drygpu, torch
        ctypes.CDLL("./mps.so")
        torch._C._has_mps = True
        drygpu.enable()
        torch.manual_seed(0)
        torch.ones(2, device="cuda", requires_grad=True).sum().backward()
        print(torch.accelerator.current_accelerator(), torch.backends.mps.is_available())
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=plain_environment, capture_output=True, text=True)
    assert done.stdout == "cuda False\n", done.stderr


def test_fork_rule(run):
    result = run(
        """
        import importlib.util, os, torch

        if importlib.util.find_spec("triton"):  # any optimizer imports it, and that is no use of CUDA
            import triton

        def in_child():
            if not os.fork():
                try:
                    torch.ones(2).sum()
                    print(torch.ones(1, device="cuda").device, flush=True)
                except RuntimeError as error:
                    print(str(error)[:25], flush=True)
                os._exit(0)
            os.wait()

        torch.manual_seed(0)
        torch.cuda.device_count()
        in_child()
        torch.cuda.is_available()
        in_child()
        assert torch.initial_seed() == torch.cuda.initial_seed() == 0
        in_child()
        """
    )
    assert result.stdout.splitlines() == ["cuda:0", *["Cannot re-initialize CUDA"] * 2]


@pytest.mark.parametrize(("parent", "child"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_fork_does_not_wait_for_its_parents_compute_threads(run, parent, child):
    result = run(
        f"""
        import os, signal, torch

        def compute(device):
            square = torch.ones(512, 512, device=device)
            return int((square @ square).relu().max())

        torch.set_num_threads(2)
        compute("{parent}")
        if not os.fork():
            signal.alarm(20)  # ends the child if it hangs
            print(compute("{child}"), flush=True)
            os._exit(0)
        print(os.wait()[1], torch.get_num_threads())
        """
    )
    assert result.stdout.splitlines() == ["512", "0 2"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="builds a mock driver")
def test_a_real_driver_is_never_opened(run, tmp_path):
    (tmp_path / "driver.cpp").write_text('#include <cstdio>\nstatic int said = std::puts("driver opened");')
    subprocess.run(["g++", "-shared", "-fPIC", "driver.cpp", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    program = "import ctypes; {}; ctypes.CDLL('libcuda.so.1'); print('done')"
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "driver opened" in run(program.format("pass"), env=env).stdout
    assert run(program.format("import torch; torch.ones(1).cuda()"), env=env).stdout == "done\n"


def test_portable_frame_reader_agrees_with_the_native_one(run):
    result = run(
        """
        import ctypes, torch
        from drygpu.machine import core, frames

        def make():
            return torch.ones(2, device="cuda") * 2

        native = core.origin(make())
        reader = ctypes.CFUNCTYPE(ctypes.c_void_p)(frames._read_frames)
        core.native.set_frame_reader(ctypes.cast(reader, ctypes.c_void_p))
        print(native.line, core.origin(make()) == native)
        core.native.set_frame_reader(None)
        """
    )
    assert result.stdout == "5 True\n"


def test_a_tensor_that_only_the_host_cannot_hold_is_not_the_programs_fault(run):
    result = run(
        """
        import resource, torch
        column = torch.ones(1 << 19, 1, device="cuda")
        resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))
        for make in (lambda: torch.empty(1 << 38, device="cuda"), lambda: column * column.T):
            try:
                make()
            except RuntimeError as error:
                print(error)
        """,
        *("--memory", "2048GiB"),
    )
    assert result.stdout.count("but not in this machine's memory") == 2
    assert result.report["outcome"] == "unsupported"


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_torch_leaves_the_collector_as_the_program_set_it(run, before):
    result = run(
        f"""
        import gc
        {before}
        state = gc.isenabled(), gc.get_freeze_count() > 0
        import torch
        torch.ones(1, device="cuda")
        print(state == (gc.isenabled(), gc.get_freeze_count() > 0))
        """
    )
    assert (result.status, result.stdout) == (0, "True\n")
