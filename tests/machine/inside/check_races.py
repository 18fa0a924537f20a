"""Races are reported every time, and ordered work never is."""

import pytest
import torch
from torch import cuda


def kinds(findings):
    return [finding.kind for finding in findings]


ORDERINGS = {
    "wait_stream": lambda side: side.wait_stream(cuda.current_stream()),
    "event": lambda side: side.wait_event(cuda.current_stream().record_event()),
    "neutral stream": lambda side: torch.Stream.wait_stream(side, torch.accelerator.current_stream()),
    "synchronize": lambda side: cuda.synchronize(),
    "item": lambda side: torch.ones(1, device="cuda").item(),
    "query": lambda side: cuda.current_stream().record_event().query(),
}


@pytest.mark.parametrize("order", ORDERINGS.values(), ids=ORDERINGS)
def test_ordered_streams_are_quiet(order, findings):
    side, x = cuda.Stream(), torch.ones(4, device="cuda")
    order(side)
    with cuda.stream(side):
        assert x.add_(1).sum().item() == 8
    assert not findings


def test_a_wait_covers_only_earlier_work(findings):
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    x = torch.ones(4, device="cuda")
    with cuda.stream(side):
        x.sum()
    (race,) = findings
    assert (race.kind, race.cause.line - race.related[0].line) == ("stream-race", 2)


def test_overwriting_what_another_stream_reads(findings):
    side, x = cuda.Stream(), torch.ones(4, device="cuda")
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x.sum()
    assert not findings
    x.zero_()
    assert kinds(findings) == ["stream-race"]


@pytest.mark.parametrize("dim", [0, 1])
def test_streams_may_own_parts_of_one_buffer(dim, findings):
    buffer = torch.empty(4, 4, device="cuda")
    for part in buffer.chunk(2, dim):
        with cuda.stream(cuda.Stream()):
            part.fill_(1)
    assert not findings


def test_autograd_and_copies_between_gpus_order_themselves(findings):
    x = torch.ones(4, device="cuda", requires_grad=True)
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        y = (x * 2).cuda(1)
    y.square().sum().backward()
    assert x.grad.tolist() == [8] * 4
    assert not findings


READS = [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.clone, torch.sum, lambda x: x[1].item()]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("waits", [False, True])
def test_non_blocking_copy_to_the_host(read, waits, findings):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True).detach().view(4)
    assert host.is_pinned() and not findings
    if waits:
        cuda.current_stream().synchronize()
    read(host)
    assert kinds(findings) == ([] if waits else ["unsynchronized-copy"])


def test_a_copy_back_to_the_gpu_is_ordered_by_the_stream(findings):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert host.cuda(non_blocking=True).sum().item() == 4
    assert not findings
