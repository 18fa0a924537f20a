"""CUDA tensors between processes, pinned loaders, free memory, the profiler and NVTX."""

import json

import psutil
import pytest
import torch
import torch.multiprocessing as mp
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, TensorDataset


def consumer(inbox, outbox):
    layer, whole, tail, empty, event = inbox.get()
    event.synchronize()
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.requires_grad
    assert tail.device == torch.device("cuda:1") and empty.is_cuda
    tail += 10
    assert whole.tolist() == [0, 1, 12, 13]
    layer.weight.data.fill_(7)
    with pytest.raises(RuntimeError, match="received from another process"):
        outbox.put(tail)
    outbox.put(tail * 2)  # the sender drops it at once
    inbox.get()


def check_sharing():
    context = mp.get_context("spawn")
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    child = context.Process(target=consumer, args=(inbox, outbox), daemon=True)
    child.start()
    layer, whole = torch.nn.Linear(1, 1).cuda().share_memory(), torch.arange(4.0, device="cuda:1")
    event = torch.cuda.Event(interprocess=True)
    event.record()
    before = torch.cuda.memory_allocated(1)
    inbox.put((layer, whole, whole[2:], torch.empty(0, device="cuda"), event))
    assert torch.cuda.memory_allocated(1) == before
    assert outbox._reader.poll(120)
    assert outbox.get().tolist() == [24, 26]
    assert whole.tolist() == [0, 1, 12, 13] and layer.weight.item() == 7
    inbox.put(None)
    child.join()
    assert child.exitcode == 0


def check_prefetching_loader():
    data, side, total = torch.randn(16, 4), torch.cuda.Stream(), torch.zeros((), device="cuda")
    loader = DataLoader(TensorDataset(data), batch_size=4, num_workers=2, pin_memory=True, persistent_workers=True)
    for _ in range(2):
        for (batch,) in loader:
            assert batch.is_pinned()
            with torch.cuda.stream(side):
                batch = batch.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            batch.record_stream(torch.cuda.current_stream())
            total += batch.sum()
    torch.testing.assert_close(total.cpu(), 2 * data.sum())


def check_profiler():
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    for activities in (None, [ProfilerActivity.CUDA], [ProfilerActivity.CPU, ProfilerActivity.CUDA]):
        plan = schedule(wait=0, warmup=1, active=2, repeat=1)
        with profile(activities=activities, schedule=plan, profile_memory=True, with_stack=True) as trace:
            for _ in range(3):
                layer(x).sum().backward()
                trace.step()
        trace.export_chrome_trace("trace.json")
    with open("trace.json") as file:
        assert "aten::addmm" in {event.get("name") for event in json.load(file)["traceEvents"]}
    assert any(row.self_device_memory_usage > 0 for row in trace.key_averages())
    with torch.autograd.profiler.profile(use_device="cuda") as legacy:
        layer(x)
    assert "aten::addmm" in legacy.key_averages().table(sort_by="cuda_time_total")
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(), torch.cuda.nvtx.range("step"):
        layer(x)


def check_free_memory_fits_the_host():
    free, total = torch.cuda.mem_get_info(0)
    assert 0 < free < psutil.virtual_memory().total and total == torch.cuda.get_device_properties(0).total_memory
    block = torch.empty(20 << 20, dtype=torch.uint8, device="cuda")
    assert free - torch.cuda.mem_get_info(0)[0] == block.nbytes


if __name__ == "__main__":
    check_sharing()
    check_prefetching_loader()
    check_profiler()
    check_free_memory_fits_the_host()
    print("finished")
