"""Generators, memory, streams, storages and the rest of torch.cuda."""

import ctypes
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import cuda, nn

from drygpu.machine import core

MIB = 1 << 20
DRAWS = {
    "randn": lambda: torch.randn(64, device="cuda"),
    "randperm": lambda: torch.randperm(64, device="cuda"),
    "multinomial": lambda: torch.ones(64, device="cuda").multinomial(32),
    "dropout": lambda: F.dropout(torch.ones(64, device="cuda")),
    "nested dropout": lambda: F.dropout(torch.nested.nested_tensor([torch.ones(64)], device="cuda"))[0],
    "attention": lambda: F.scaled_dot_product_attention(*[torch.ones(1, 1, 32, 8, device="cuda")] * 3, dropout_p=0.5),
    "rnn": lambda: torch.rnn_tanh(
        *[torch.ones(2, 9, 4, device="cuda")] * 2, [torch.eye(4, device="cuda")] * 4, False, 2, 0.5, True, False, False
    )[0],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_gpus_own_generator_governs_a_draw(draw):
    cpu, first, second = torch.get_rng_state(), cuda.get_rng_state(0), cuda.get_rng_state(1)
    drawn = draw()
    assert not torch.equal(draw(), drawn)
    assert torch.equal(cpu, torch.get_rng_state()) and torch.equal(second, cuda.get_rng_state(1))
    cuda.set_rng_state(first)
    assert torch.equal(draw(), drawn)


def test_one_seed_gives_the_same_numbers_on_every_gpu_and_others_on_the_cpu():
    cpu, first, second = (torch.rand(8, device=device).tolist() for device in ("cpu", "cuda:0", "cuda:1"))
    assert first == second != cpu
    assert cuda.get_rng_state().shape == (16,)


@pytest.fixture
def empty_gpu():
    gc.collect()
    cuda.empty_cache()
    cuda.set_device(1)
    cuda.reset_peak_memory_stats()
    assert cuda.memory_reserved() == 0
    return lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [(0, 0, 0), (1, 512, 2 * MIB), (2 * MIB, 2 * MIB, 20 * MIB), (11 * MIB, 12 * MIB, 12 * MIB)],
)
def test_sizes_are_rounded_as_by_the_caching_allocator(empty_gpu, size, allocated, reserved):
    block = empty_gpu(size)
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated, reserved)
    del block
    assert (cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.memory_reserved()) == (0, allocated, reserved)


def test_freed_neighbours_merge_and_a_used_segment_is_kept(empty_gpu):
    blocks = [empty_gpu(5 * MIB) for _ in range(4)]
    del blocks[1:3]
    cuda.empty_cache()
    blocks.append(empty_gpu(9 * MIB))
    assert cuda.memory_reserved() == 20 * MIB
    assert "Allocated memory" in cuda.memory_summary()


def test_out_of_memory_is_recoverable(empty_gpu):
    held = empty_gpu(600 * MIB)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"Tried to allocate 600.00 MiB. GPU 1 has a total capacity of 1024"
    ):
        empty_gpu(600 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        held[:1].expand(1 << 40) + 1
    assert core.memory_by_site(1)[0][1:] == (600 * MIB, 1)
    del held
    assert empty_gpu(1000 * MIB).is_cuda


def test_origin_is_the_expression_that_allocated():
    made = [torch.ones(2), torch.ones(2, device="cuda") + 1, nn.Linear(2, 2).weight]
    line = test_origin_is_the_expression_that_allocated.__code__.co_firstlineno + 1
    assert [core.origin(tensor[:1])[:2] for tensor in made] == [(__file__, line)] * 3


def test_current_device_and_stream_belong_to_the_thread():
    stream, seen = cuda.Stream(1), []
    with cuda.stream(stream):
        thread = threading.Thread(target=lambda: seen.append((cuda.current_device(), cuda.current_stream(1))))
        thread.start()
        thread.join()
        assert (cuda.current_device(), cuda.current_stream()) == (1, stream)
    assert seen == [(0, cuda.default_stream(1))]
    assert torch.accelerator.current_device_index() == 0


def test_events():
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    end.record()
    assert start.elapsed_time(end) >= 0
    with pytest.raises(RuntimeError, match="Event device"):
        end.record(cuda.current_stream(1))


@pytest.mark.parametrize("make", [cuda.Event, lambda **options: torch.Event("cuda", **options)])
def test_no_time_is_measured_between_gpus(make):
    start, end = make(enable_timing=True), make(enable_timing=True)
    start.record(cuda.current_stream(0))
    end.record(cuda.current_stream(1))
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        start.elapsed_time(end)


def test_each_priority_has_its_own_streams():
    streams = [cuda.Stream(priority=priority) for priority in (1, 0, -1, -2, -3, -100)]
    assert [stream.priority for stream in streams] == [0, 0, -1, -2, -3, -3]
    assert len(set(streams)) == 6 and cuda.Stream.priority_range() == (0, -3)


def test_an_external_stream_keeps_its_handle_and_its_order(findings):
    handle = ctypes.c_void_p()
    cuda.check_error(cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    own = cuda.Stream(1)
    for pointer in (handle.value, 0x7F00DEAD0000, own.cuda_stream):
        with cuda.stream(cuda.ExternalStream(pointer, 1)):
            made = torch.ones(2, device="cuda")
            assert (cuda.current_stream().cuda_stream, made.get_device()) == (pointer, 1)
        with cuda.stream(cuda.ExternalStream(pointer, 1)):
            made.sum()
    with cuda.stream(own):
        made.sum()
    assert findings == []


def test_an_error_code_of_the_runtime_becomes_its_text():
    with pytest.raises(cuda.CudaError, match=r"out of memory \(2\)"):
        cuda.check_error(2)


def test_sync_debug_mode():
    x, index = torch.ones(2, device="cuda"), torch.tensor([0], device="cuda")
    cuda.set_sync_debug_mode("error")
    x[x > 0] = 0
    x[index].add_(1)
    for wait in (x.cpu, x.nonzero, x.sum().item, lambda: x[x > 0], lambda: x[[0]]):
        with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
            wait()


def test_pinning_belongs_to_the_storage():
    pinned = torch.ones(4).pin_memory()
    assert (pinned[1:].is_pinned(), pinned.clone().is_pinned()) == (True, False)


def test_legacy_types_and_storages():
    x = cuda.FloatTensor([1, 2])
    assert isinstance(x, cuda.FloatTensor) and not isinstance(x.cpu(), cuda.FloatTensor)
    assert x.cpu().type(cuda.LongTensor).type() == "torch.cuda.LongTensor"
    assert cuda.sparse.FloatTensor(cuda.LongTensor([[0, 2]]), x, torch.Size([3])).to_dense().tolist() == [1, 0, 2]
    storage = torch.UntypedStorage([1, 2], device="cuda:1").resize_(8)
    assert (str(storage.device), storage.clone().cpu().tolist()[:2]) == ("cuda:1", [1, 2])
    torch.set_default_tensor_type(cuda.FloatTensor)
    try:
        assert torch.Tensor(1).is_cuda and torch.zeros(1).is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
