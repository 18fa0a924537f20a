"""The ledger. Its figures are those of the oracle, but for expandable segments, which need a driver."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.cuda import _memory_viz

from drygpu import collector

MIB, N = 1 << 20, 1024
aten = torch.ops.aten


def blank(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@pytest.fixture(autouse=True)
def empty_cache():
    torch.mm(blank(8, 8), blank(8, 8))  # cuBLAS takes its workspace
    torch.cuda.empty_cache()


def flash_backward(query, key):
    out, sums, *rest = aten._scaled_dot_product_flash_attention(query, key, key)
    given = (torch.zeros_like(out), query, key, key, out, sums, *rest[:4], 0.0, False, *rest[4:6])
    return lambda: aten._scaled_dot_product_flash_attention_backward(*given)


def calling(function, *arguments, **named):
    return lambda: function(*arguments, **named)


TEMPORARIES = {
    "sum of a mask": (lambda: calling(torch.sum, blank(2 * N, N, dtype=torch.bool)), 16),
    "sum in float64": (lambda: calling(torch.sum, blank(N, N), dtype=torch.float64), 8),
    "sum in float32": (lambda: calling(torch.sum, blank(N, N), dtype=torch.float32), 0),
    "softmax of a transpose": (lambda: calling(torch.softmax, blank(N, N).T, 1), 2),
    "softmax backward": (lambda: calling(aten._softmax_backward_data, blank(N, N), blank(N, N), 1, torch.bfloat16), 2),
    "product with gaps": (lambda: calling(torch.mm, blank(N, 2 * N)[:, ::2], blank(N, 8)), 2),
    "product with a transpose": (lambda: calling(torch.mm, blank(N, N).T, blank(N, 8)), 0),
    "mean squared error": (lambda: calling(F.mse_loss, blank(N, N), blank(N, N)), 2),
    "grouped attention": (
        lambda: flash_backward(blank(64, 16, 16, 64).transpose(1, 2), blank(64, 16, 4, 64).transpose(1, 2)),
        36.5,
    ),
}


@pytest.mark.parametrize("name", TEMPORARIES)
def test_a_kernel_takes_its_temporaries(name):
    prepare, expected = TEMPORARIES[name]
    call = prepare()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    statistics = torch.cuda.memory_stats()
    taken = statistics["requested_bytes.all.peak"] - statistics["requested_bytes.all.current"]
    assert result is not None and taken / MIB == pytest.approx(expected, abs=0.01)


def test_each_stream_has_its_own_pool():
    before = torch.cuda.memory_reserved()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()) * 2:
        with torch.cuda.stream(stream):
            torch.empty(30 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - before == 60 * MIB


@pytest.mark.filterwarnings("ignore:.*_set_allocator_settings")
@pytest.mark.parametrize(("expands", "reserved"), [(False, 30 + 50 + 70), (True, 80)])
def test_growing_tensors_leave_segments_behind_unless_those_expand(expands, reserved):
    before = torch.cuda.memory_reserved()
    torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expands}")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in (30, 50, 70):
                torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() - before == reserved * MIB
    finally:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")


def test_torch_reads_the_recorded_history():
    torch.cuda.memory._record_memory_history()
    kept = torch.empty(3 * MIB, dtype=torch.uint8, device="cuda")
    torch.empty(5 * MIB, dtype=torch.uint8, device="cuda")
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)
    events = [
        (each["action"], each["size"] // MIB)
        for each in snapshot["device_traces"][0]
        if "segment" not in each["action"]
    ]
    assert events[:4] == [("alloc", 3), ("alloc", 5), ("free_requested", 5), ("free_completed", 5)]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    [block] = [each for each in blocks if each["state"] == "active_allocated" and each["requested_size"] == kept.nbytes]
    assert __file__ in [frame["filename"] for frame in block["frames"]]
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()
    assert "total_reserved" in _memory_viz.segsum(snapshot) and "3.0MiB" in _memory_viz.trace(snapshot)


def test_the_history_is_recorded_on_a_thread_without_python_frames():
    weight = torch.ones(7 * MIB, device="cuda", requires_grad=True)
    weight.register_hook(lambda gradient: None)  # so that autograd's own thread runs the pass
    torch.cuda.memory._record_memory_history()
    weight.sin().sum().backward()
    sizes = [each["size"] for each in torch.cuda.memory._snapshot()["device_traces"][0] if each["action"] == "alloc"]
    torch.cuda.memory._record_memory_history(None)
    assert sizes.count(weight.nbytes) >= 2  # the sine, and the gradient


def test_a_refused_call_keeps_no_tensor_alive():
    def attend():
        query = torch.ones(65536, 1, 1, 8, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(query, query, query, dropout_p=0.1)

    gc.collect()
    before = torch.cuda.memory_allocated()
    with collector.paused():
        try:
            attend()
        except RuntimeError:
            pass
        else:
            pytest.fail("a batch of 65,536 is past the kernel's limit")
        assert torch.cuda.memory_allocated() == before
